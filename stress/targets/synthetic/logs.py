"""A rank's output, of which the start and the end are kept."""

KEPT_CHARACTERS = 2**18


class Log:
    def __init__(self, kept_characters: int = KEPT_CHARACTERS) -> None:
        """That many are kept at each end."""
        self._kept = kept_characters
        self._head = self._tail = ""
        self._dropped = 0

    def add(self, text: str) -> None:
        room = self._kept - len(self._head)
        self._head += text[:room]
        tail = self._tail + text[room:]
        self._tail = tail[-self._kept :]
        self._dropped += len(tail) - len(self._tail)

    def __str__(self) -> str:
        gap = f"\n[epstress left out {self._dropped} characters]\n" if self._dropped else ""
        return self._head + gap + self._tail

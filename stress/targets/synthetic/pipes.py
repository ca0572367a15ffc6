"""A pipe from a child, read in whole lines and never waited for."""

import contextlib
import os
import time

_MAX_BYTES_AT_ONCE = 2**20
# Output with no line end, such as a progress bar, is cut into lines of about this length.
_MAX_LINE_BYTES = 2**22
# A pipe holds 16 pages, and short writes do not fill them to the last byte.
_FULL_BYTES = 60_000
# A child that prints without end must still be seen to make no progress.
_MAX_BLOCKED_S, _MAX_BLOCKED_BYTES = 20.0, 2**27


class LinePipe:
    def __init__(self, max_line_bytes: float = _MAX_LINE_BYTES) -> None:
        self.fd, self.child_fd = os.pipe2(os.O_CLOEXEC)
        os.set_blocking(self.fd, False)
        self._max_line_bytes = max_line_bytes
        self._unread = bytearray()
        self._read_s = time.monotonic()
        self._was_full = False
        self._blocked_s, self._blocked_bytes = 0.0, 0

    @property
    def blocked_s(self) -> float:
        """How long the child has had to wait for the reader, up to a limit.

        A child that filled the pipe fills it again while the reader works on what it has read.
        """
        still_s = time.monotonic() - self._read_s if self._was_full else 0.0
        return min(_MAX_BLOCKED_S, self._blocked_s + still_s)

    def forget_blocking(self) -> None:
        self._blocked_s, self._blocked_bytes = 0.0, 0

    def read(self, final: bool = False) -> list[str]:
        """With `final`, a last line that has no end too."""
        return self.read_block(final).decode(errors="replace").split("\n")[:-1]

    def read_block(self, final: bool = False) -> bytes:
        """The same lines in one piece, each with its line end."""
        unread, before = self._unread, len(self._unread)
        with contextlib.suppress(BlockingIOError):
            while len(unread) - before < _MAX_BYTES_AT_ONCE:
                unread += os.read(self.fd, 2**16)
        self._note_blocking(len(unread) - before)
        end = unread.rfind(b"\n", before) + 1
        if len(unread) - end > (0 if final else self._max_line_bytes):
            unread += b"\n"
            end = len(unread)
        block = bytes(unread[:end])
        del unread[:end]
        return block

    def close(self) -> None:
        """The child's end is held open until now, so the pipe never reads as ended."""
        os.close(self.fd)
        os.close(self.child_fd)

    def _note_blocking(self, read_bytes: int) -> None:
        """A pipe that is full may have held the child up ever since the last read."""
        since_s, self._read_s = self._read_s, time.monotonic()
        self._was_full = read_bytes >= _FULL_BYTES and self._blocked_bytes < _MAX_BLOCKED_BYTES
        if self._was_full:
            self._blocked_bytes += read_bytes
            self._blocked_s += self._read_s - since_s

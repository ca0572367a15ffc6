"""A pipe from a child, read in whole lines and never waited for."""

import contextlib
import os

_MAX_BYTES_AT_ONCE = 2**20
# Output with no line end, such as a progress bar, is cut into lines of this length.
_MAX_LINE_BYTES = 2**22


class LinePipe:
    def __init__(self) -> None:
        self.fd, self.child_fd = os.pipe2(os.O_CLOEXEC)
        os.set_blocking(self.fd, False)
        self._partial = b""

    def read(self, final: bool = False) -> list[str]:
        """With `final`, a last line that has no end too."""
        data = self._partial
        with contextlib.suppress(BlockingIOError):
            while len(data) - len(self._partial) < _MAX_BYTES_AT_ONCE:
                data += os.read(self.fd, 2**16)
        *lines, self._partial = data.split(b"\n")
        if self._partial and (final or len(self._partial) > _MAX_LINE_BYTES):
            lines.append(self._partial)
            self._partial = b""
        return [line.decode(errors="replace") for line in lines]

    def close(self) -> None:
        """The child's end is held open until now, so the pipe never reads as ended."""
        os.close(self.fd)
        os.close(self.child_fd)

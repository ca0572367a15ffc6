"""Standard output and error that outlive their reader, as in `epstress run ... 2>&1 | head`."""

import errno
import io
import os
import sys
from typing import Any, TextIO


class _Output(io.FileIO):
    """Once its reader has gone, it discards what is written, and the command goes on."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.has_reader = True
        # A terminal that has hung up answers with an I/O error.
        self._gone = {errno.EPIPE, errno.ECONNRESET, *[errno.EIO] * self.isatty()}

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in self._gone:
                raise
        self.has_reader = False
        discard_output(self.fileno())
        return super().write(data)


def guard_streams() -> None:
    """Replace the process's own streams. One that a caller has put in their place is kept."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.stdout, 1)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.stderr, 2)


def has_reader(stream: TextIO) -> bool:
    """False once a write has found that nobody reads the stream."""
    raw = getattr(getattr(stream, "buffer", None), "raw", None)
    return raw.has_reader if isinstance(raw, _Output) else True


def discard_output(descriptor: int) -> None:
    """Point the descriptor at the null device, for this process and for those that it starts."""
    null = os.open(os.devnull, os.O_WRONLY)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


def _guarded(stream: TextIO | None, descriptor: int) -> TextIO:
    """`stream` is None if the descriptor was closed from the start."""
    if stream is None:
        discard_output(descriptor)
    else:
        stream.flush()
    return io.TextIOWrapper(
        io.BufferedWriter(_Output(descriptor)),
        encoding=stream.encoding if stream else None,
        # A name or a log line may hold what the terminal's encoding does not.
        errors="backslashreplace",
        line_buffering=any(getattr(stream, key, 0) for key in ("line_buffering", "write_through")),
    )

"""Keeps two runs on one host from starting NVSHMEM at the same moment.

When ranks share a GPU, NVSHMEM has them meet in a shared-memory file whose name is the same for
every job on the host. It removes that file only in an orderly end, which no rank here has.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_MEETING_FILES = "mps_shm_[0-9]*"
_PATIENCE_S, _RETRY_S = 30.0, 0.02


@contextlib.contextmanager
def turn_to_start(folder: Path = Path("/dev/shm")) -> Iterator[None]:
    """For one rank of a run, since the others cannot start without it."""
    # A lock on the folder itself reaches as far as the name does, and leaves no file.
    lock = os.open(folder, os.O_RDONLY)
    try:
        is_ours = _lock(lock)
        before = set(folder.glob(_MEETING_FILES))
        try:
            yield
        finally:
            for path in set(folder.glob(_MEETING_FILES)) - before if is_ours else ():
                path.unlink(missing_ok=True)
    finally:
        os.close(lock)


def _lock(fd: int) -> bool:
    """Gives up in the end, since the run that holds it may be frozen."""
    end_s = time.monotonic() + _PATIENCE_S
    while time.monotonic() < end_s:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_RETRY_S)
        except OSError:
            break
        else:
            return True
    return False

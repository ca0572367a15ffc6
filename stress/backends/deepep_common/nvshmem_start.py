"""Starts NVSHMEM on a shared GPU apart from other runs, and leaves no file behind.

There it has the ranks meet in a shared-memory file whose name is the same for every job on the
host, and CUDA adds one for each rank's events. Every rank has opened them when the start is over.
The libraries remove them only in an orderly end, which no rank here has.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_PATIENCE_S, _RETRY_S = 30.0, 0.02


@contextlib.contextmanager
def shared_start(leads: bool, folder: Path = Path("/dev/shm")) -> Iterator[None]:
    """One rank of a run `leads`: it waits for the run's turn, and the others wait for it."""
    # A lock on the folder itself reaches as far as the name does, and leaves no file.
    lock = os.open(folder, os.O_RDONLY)
    try:
        ours = [f"cuda.shm.*.{os.getpid():x}.*"]
        if leads and _lock(lock):
            ours.append("mps_shm_[0-9]*")
        before = set(folder.iterdir())
        try:
            yield
        finally:
            for path in {path for pattern in ours for path in folder.glob(pattern)} - before:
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

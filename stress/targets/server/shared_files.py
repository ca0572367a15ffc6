"""The files that a server has made in /dev/shm, which a killed one leaves behind."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


class SharedFiles:
    """A file is the server's if it is newer than the server, and one of its processes has used it.

    What is known is kept in the server's folder, so that its janitor can finish without the agent.
    """

    def __init__(self, folder: Path, shared: Path = SHARED_MEMORY) -> None:
        self._shared = shared
        self._older, self._used = folder / "older-inodes", folder / "used-inodes"

    def begin(self) -> None:
        """Call this before the server starts."""
        self._older.write_text(" ".join(map(str, self._files())))
        self._used.touch()

    def note(self, pids: Iterable[int]) -> None:
        used = {inode for pid in pids for inode in self._used_by(pid)}
        with contextlib.suppress(OSError), self._used.open("a") as file:
            file.write("".join(f"{inode}\n" for inode in used - _inodes_in(self._used)))

    def left(self) -> list[Path]:
        try:
            ours = _inodes_in(self._used) - _inodes_in(self._older)
        except OSError:
            return []
        return [path for inode, path in self._files().items() if inode in ours]

    def _files(self) -> dict[int, Path]:
        with contextlib.suppress(OSError), os.scandir(self._shared) as entries:
            return {e.inode(): Path(e.path) for e in entries if e.is_file(follow_symlinks=False)}
        return {}

    def _used_by(self, pid: int) -> set[int]:
        """By inode, since a semaphore is mapped under a name that it no longer has."""
        try:
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
        except OSError:
            return set()
        marker = b" " + os.fsencode(self._shared) + b"/"
        return {int(line.split()[4]) for line in lines if marker in line}


def _inodes_in(path: Path) -> set[int]:
    return set(map(int, path.read_text().split()))

"""Keeps a finding that the soak's folder could not take, so that no resume passes without it.

Each driver leaves a note in the folder before its first trial, and closes the note when all that
it found is stored. Until then, a finding that cannot be stored goes to a file on the driver's own
machine. A resume that meets an open note looks for that file. On another machine it cannot tell a
driver that was killed from one that lost its store, so there the soak cannot pass.
"""

import contextlib
import hashlib
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from stress.campaign.folder import CampaignFolder
from stress.campaign.soak.ledger import Entry
from stress.errors import BadInput

_FOLDER = "ledger/drivers"


@dataclass(frozen=True, kw_only=True)
class _Note:
    host: str
    # The driver's temporary directory, and what tells it from any other of that name.
    directory: str
    directory_id: str | None
    closed: bool = False
    # The trials whose findings never reached the ledger.
    unstored: tuple[Entry, ...] = ()


_NOTE, _ENTRIES = TypeAdapter(_Note), TypeAdapter(tuple[Entry, ...])


class UnstoredFindings:
    def __init__(self, writer: CampaignFolder, driver: str) -> None:
        self._writer, self._folder, self._driver = writer, writer.reader, driver
        directory = tempfile.gettempdir()
        self._note = _Note(
            host=socket.gethostname(), directory=directory, directory_id=_id_of(directory)
        )
        # Where this driver keeps what it cannot store.
        self.file = _file_of(driver, directory)
        # What earlier drivers found and could not store, and why that may not be all.
        self.entries: list[Entry] = []
        self.doubts: list[str] = []

    def take_over(self, assume_killed: bool) -> None:
        """Read the earlier drivers' notes, and leave one. Raises `BadInput`."""
        for name in self._folder.files(_FOLDER):
            if name.endswith(".json"):
                self._settle(name, assume_killed)
        self._put(self._driver, self._note)

    def keep(self, entries: Sequence[Entry]) -> bool:
        """Make these the trials that are kept on this machine. Returns whether that worked."""
        try:
            self.file.unlink(missing_ok=True)
            if entries:
                # Even if it stays empty, the file tells a resume that something was lost.
                self.file.touch(0o600, exist_ok=False)
                self.file.write_bytes(_ENTRIES.dump_json(tuple(entries)))
        except OSError:
            return False
        return True

    def close(self) -> None:
        """Call this only when every finding is stored."""
        with contextlib.suppress(BadInput):
            self._put(self._driver, replace(self._note, closed=True))

    def _settle(self, name: str, assume_killed: bool) -> None:
        driver = Path(name).stem
        try:
            note = _NOTE.validate_json(self._folder.read(name) or b"")
        except ValidationError:
            self.doubts.append(f"{self._folder.child(name).location} is damaged")
            return
        if not note.closed:
            file = _file_of(driver, note.directory)
            is_here = note.directory_id is not None and _id_of(note.directory) == note.directory_id
            try:
                note = replace(note, unstored=_ENTRIES.validate_json(file.read_bytes()))
            except FileNotFoundError:
                if not is_here and not assume_killed:
                    self.doubts.append(
                        f"an earlier driver on {note.host} did not end in order, and may have had "
                        "a finding that it could not store. If its output shows none, resume with "
                        "--assume-killed"
                    )
                    return
            except (OSError, ValidationError):
                self.doubts.append(
                    f"an earlier driver kept a finding in {file}, which is unreadable"
                )
                return
            self._put(driver, replace(note, closed=True))
            with contextlib.suppress(OSError):
                file.unlink()
        self.entries += note.unstored

    def _put(self, driver: str, note: _Note) -> None:
        self._writer.put(f"{_FOLDER}/{driver}.json", _NOTE.dump_json(note))


def _file_of(driver: str, directory: str) -> Path:
    return Path(directory, f"epstress-unstored-{driver}.json")


def _id_of(directory: str) -> str | None:
    """It changes with the machine, with a reboot and with the container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        mounts = map(bytes.split, Path("/proc/self/mounts").read_bytes().splitlines())
        # A container's root file system names the container's own layer in its options.
        roots = [mount for mount in mounts if mount[1] == b"/"]
        info = Path(directory).stat()
    except (OSError, ValueError):
        return None
    return hashlib.sha256(repr((boot, roots, info.st_dev, info.st_ino)).encode()).hexdigest()[:16]

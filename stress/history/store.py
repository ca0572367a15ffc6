"""Where a run's folder lives. Every file appears whole or not at all."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileType

from stress.errors import BadInput
from stress.scenario.remote import Uri, is_uri

# These show an object only once it is complete, and have no folders to make.
_OBJECT_STORES = ("s3", "gcs")
_RESERVE_NAME, _RESERVE_BYTES = ".reserve", 1 << 20


class Taken(BadInput):
    """There is a folder of that name already."""


def place_of(location: str, flag: str = "") -> Path | Uri:
    """A path on this machine, which a file URI is too, or else the URI."""
    if is_uri(location):
        uri = Uri.parse(location)
        if uri.parts.scheme != "file":
            return uri
        if uri.parts.netloc not in ("", "localhost"):
            raise BadInput(f"{flag}{uri}: a file URI has three slashes: file:///path")
        location = unquote(uri.parts.path) or "/"
    return Path(os.path.expanduser(location))  # noqa: PTH111


class Store:
    """The folder of one run, on a disk or at a URI: new and empty, unless `existing` allows."""

    def __init__(self, out: str, run_id: str, existing: bool = False) -> None:
        place = place_of(out, "--out ")
        self.is_remote, self._is_new = isinstance(place, Uri), not existing
        try:
            self._folder = (
                _Remote(place / run_id, existing)
                if isinstance(place, Uri)
                else _Disk(place.absolute() / run_id, existing)
            )
        except OSError as error:
            why = error.strerror or error
            raise BadInput(f"--out {place}: cannot be written: {why}") from None
        # For people and records, and with any credentials, as the `out` of runs inside it.
        self.location, self.as_out = self._folder.location, self._folder.as_out

    def put(self, name: str, data: bytes) -> None:
        """Create or replace a file, and the folders above it. Raises `OSError`."""
        self._folder.put(name, data)

    def reserve(self) -> None:
        """Set room aside on a disk, for the first `put` that finds it full. Raises `OSError`."""
        if isinstance(self._folder, _Disk) and not self._folder.reserve.exists():
            self.put(_RESERVE_NAME, bytes(_RESERVE_BYTES))

    def release(self) -> None:
        if isinstance(self._folder, _Disk):
            with contextlib.suppress(OSError):
                self._folder.reserve.unlink()

    def discard(self) -> None:
        """Remove a new folder from a disk, so that its name is free again."""
        if isinstance(self._folder, _Disk) and self._is_new:
            shutil.rmtree(self.location, ignore_errors=True)


def _taken(location: str) -> Taken:
    return Taken(f"{location} exists already: choose another --run-id")


def _partial(name: str) -> str:
    """Readers of a Parquet folder pass over names that start with a dot."""
    return f".{name}.{os.getpid()}.tmp"


class _Disk:
    def __init__(self, root: Path, existing: bool) -> None:
        self._root, self.reserve = root, root / _RESERVE_NAME
        self.location = self.as_out = str(self._root)
        self._root.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._root.mkdir(exist_ok=existing)
        except FileExistsError:
            raise _taken(self.location) from None

    def put(self, name: str, data: bytes) -> None:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(_partial(path.name))
        try:
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.reserve.exists():
                raise
            # Written over, since room that is given back may go to whoever filled the disk.
            with self.reserve.open("r+b") as file:
                file.write(data)
                file.truncate()
            self.reserve.replace(path)
        finally:
            partial.unlink(missing_ok=True)


class _Remote:
    def __init__(self, uri: Uri, existing: bool) -> None:
        self._uri = uri
        self.location, self.as_out = str(uri), uri.whole
        self._system, self._root = uri.open()
        try:
            found = self._system.get_file_info(self._root).type
        except (OSError, pa.ArrowException) as error:
            raise OSError(uri.scrubbed(error)) from None
        if found != FileType.NotFound and not existing:
            raise _taken(self.location)

    def put(self, name: str, data: bytes) -> None:
        path = f"{self._root}/{name}"
        try:
            if self._system.type_name in _OBJECT_STORES:
                self._write(path, data)
            else:
                folder, _, leaf = path.rpartition("/")
                self._system.create_dir(folder)
                self._write(f"{folder}/{_partial(leaf)}", data)
                self._system.move(f"{folder}/{_partial(leaf)}", path)
        except (OSError, pa.ArrowException) as error:
            raise OSError(self._uri.scrubbed(error)) from None

    def _write(self, path: str, data: bytes) -> None:
        with self._system.open_output_stream(path, compression=None) as file:
            file.write(data)

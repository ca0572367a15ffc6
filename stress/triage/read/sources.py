"""Reads files, folders and streams as blocks of UTF-8, whatever their compression and encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from stress.errors import BadInput
from stress.triage.read.lines import printable

BLOCK_BYTES = 1 << 19
STDIN = "-"

Log = str | os.PathLike[str] | IO[bytes] | IO[str]

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY&SY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: pipe it through zstdcat",
    b"PAR1": "a Parquet file",
    b"\x7fELF": "a program or a core dump",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF-": "a PDF file",
}
# `ValueError` is from a stream that is closed, or cannot decode its file.
_READ_ERRORS = (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError)


class Unreadable(BadInput):
    """A log could not be read, or only in part."""


@dataclass(frozen=True)
class LogSource:
    name: str
    origin: Path | IO[Any]
    # A file that the user named must be readable. One that was found in a folder need not be.
    named: bool = True

    def blocks(self) -> Iterator[bytes]:
        """Yields blocks that end at line ends. On an error, yields the rest and raises
        `Unreadable`.
        """
        pending = b""
        try:
            for chunk in self._decoded():
                pending += chunk
                if len(pending) >= BLOCK_BYTES:
                    cut = pending.rfind(b"\n") + 1 or len(pending)
                    yield pending[:cut]
                    pending = pending[cut:]
        except _READ_ERRORS as error:
            if pending:
                yield pending
            reason = getattr(error, "strerror", None) or error
            raise Unreadable(printable(f"{self.name}: {reason}")) from None
        if pending:
            yield pending

    def _decoded(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            origin = self.origin
            stream: IO[Any]
            stream = stack.enter_context(origin.open("rb")) if isinstance(origin, Path) else origin
            head = stream.read(4096)
            if isinstance(head, str):
                text: Any = head
                while text:
                    yield text.encode(errors="replace")
                    text = stream.read(BLOCK_BYTES)
                return
            for magic, decompress in _DECOMPRESSORS.items():
                if head.startswith(magic):
                    stream = stack.enter_context(decompress(_Rewound(head, stream)))
                    head = _read_some(stream)
                    break
            for magic, what in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise Unreadable(
                        printable(f"{self.name}: this is not a text log. It is {what}")
                    )
            encoding = _wide_encoding(head[:4096])
            decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
            chunk = head.removeprefix(codecs.BOM_UTF8)
            while chunk:
                yield decoder.decode(chunk).encode() if decoder else chunk
                chunk = _read_some(stream)


def find_sources(logs: Iterable[Log | Iterable[Log]]) -> list[LogSource]:
    """A source for each file, once, in the order given. Raises `BadInput`."""
    found: dict[object, LogSource] = {}
    for log in _flattened(logs):
        if not isinstance(log, str | os.PathLike):
            found.setdefault(id(log), LogSource(f"<stream {len(found) + 1}>", log))
        elif log == STDIN:
            if sys.stdin is None:
                raise BadInput("-: standard input is closed")
            found[STDIN] = LogSource("<stdin>", sys.stdin.buffer)
        else:
            for path, named in _files(os.fspath(log)):
                found.setdefault(os.path.realpath(path), LogSource(str(path), path, named))
    if not found:
        raise BadInput("name a log file or a folder, or - for standard input")
    return list(found.values())


def _flattened(logs: Iterable[Any]) -> Iterator[Log]:
    for given in logs:
        is_many = isinstance(given, Iterable) and not isinstance(given, bytes | bytearray)
        for log in given if is_many and not _is_a_log(given) else [given]:
            if not _is_a_log(log):
                raise BadInput(
                    f"a log is a path or an open stream, not {type(log).__name__}. "
                    "Wrap a log's contents in io.StringIO or io.BytesIO"
                )
            yield log


def _is_a_log(log: object) -> bool:
    return isinstance(log, str | os.PathLike) or hasattr(log, "read")


def _files(name: str) -> list[tuple[Path, bool]]:
    # `os.path`, unlike `Path`, answers for a name that is too long or not searchable.
    if not os.path.exists(name):  # noqa: PTH110
        raise BadInput(f"{printable(name)[:200]}: no such file or folder")
    if not Path(name).is_dir():
        return [(Path(name), True)]
    paths: list[Path] = []
    errors: list[OSError] = []
    for folder, folders, files in os.walk(name, onerror=errors.append):
        folders[:] = [child for child in folders if not child.startswith(".")]
        inside = (Path(folder, file) for file in files if not file.startswith("."))
        # Opening a pipe or a socket, which Ray's session folder has, could block for ever.
        paths += filter(os.path.isfile, inside)
    # A folder that cannot be listed is kept, so that reading it fails and the user hears of it.
    paths += (Path(error.filename) for error in errors)
    if not paths:
        raise BadInput(f"{printable(name)}: this folder holds no files")
    return [(path, False) for path in sorted(paths)]


def _read_some(stream: IO[bytes]) -> bytes:
    # `read` would throw away what it had decompressed when it meets a damaged end.
    return bytes(getattr(stream, "read1", stream.read)(BLOCK_BYTES))


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if the log starts in one of them. PowerShell saves output as UTF-16."""
    encoding = json.detect_encoding(head)
    has_mark = encoding in ("utf-16", "utf-32")
    # Without a byte order mark the guess rests on the first bytes, which may be stray NULs.
    is_utf16 = encoding.startswith("utf-16") and head.count(0) > len(head) / 4
    return encoding if has_mark or is_utf16 else None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)

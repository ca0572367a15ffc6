"""Writes the local file that `--html` or `--trace` names."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stress.errors import BadInput

if TYPE_CHECKING:
    from stress.history.reader import Folder

_RESULT_NAMES = ("verdict.json", "isolate.json")
FILE = click.Path(dir_okay=False, readable=False)


def destination(flag: str, name: str | None, sources: "Iterable[Folder]") -> Path | None:
    """The file to write, which may not be one of the stored files in `sources`."""
    if name is None:
        return None
    if not name or "://" in name:
        raise BadInput(f"{flag} takes the name of a local file")
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        return path
    path = Path(os.path.realpath(path))
    is_history = path.suffix in (".yaml", ".parquet", ".log") or path.name in _RESULT_NAMES
    if is_history and any(path.is_relative_to(folder.location) for folder in sources):
        raise BadInput(f"{flag} {name}: that would overwrite the run's own history")
    return path


def write_file(flag: str, path: Path, pieces: Iterable[str]) -> None:
    """An earlier file of that name stays until the new one is whole."""
    partial = path.with_name(f".epstress-{os.getpid()}.tmp")
    try:
        # A device or a pipe is written to, not replaced.
        target = path if path.exists() and not path.is_file() else partial
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with target.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.writelines(pieces)
            if target is partial:
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        # The reader of the pipe has had all that it wants.
        return
    except OSError as error:
        raise BadInput(f"{flag} {path}: cannot be written: {error.strerror or error}") from None
    click.echo(f"wrote {path}", err=True)

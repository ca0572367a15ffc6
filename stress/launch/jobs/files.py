"""Gathers the local files that a command names, so that a job gets those and no others.

Ray's own way is to upload a whole folder, less what git ignores. That would send a home folder's
keys along, and leave out an ignored trace.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stress.errors import BadInput
from stress.scenario.document import parse, read_text

# Every release of Ray takes an upload of this size.
MAX_BYTES = 100 * 2**20
_CLASS = re.compile(r"(\w{1,200})[\w.]*:\w+")


class Upload:
    """Each file keeps its whole path below `folder`, so relative paths lead where they did."""

    def __init__(self, here: Path, folder: Path) -> None:
        self.folder = folder
        self.files: list[Path] = []
        self._here = here
        self._bytes = 0

    @property
    def start_in(self) -> Path:
        """The copy of the current folder, within the upload."""
        return _mirrored(self._here)

    def add_argument(self, word: str) -> str:
        """Returns what the job must call it. A folder with an absolute path is the cluster's."""
        path, is_absolute = _absolute(self._here, word), Path(word).is_absolute()
        if _is_file(path):
            self._add_file(path)
            return f"./{os.path.relpath(path, self._here)}" if is_absolute else word
        if word and not is_absolute and os.path.isdir(path):  # noqa: PTH112
            for file in filter(_is_file, path.rglob("*")):
                self._copy(file, _mirrored(file))
        return word

    def add_setting(self, setting: str) -> None:
        """The `a.b=x` of `--set`, or the `a.b=x,y` of `--vary`."""
        value = setting.partition("=")[2]
        self._add_names([*_texts_in(value), *value.split(",")], self._here)

    def _add_file(self, path: Path) -> None:
        """With the files that it names, such as a scenario's trace."""
        if path not in self.files:
            self._copy(path, _mirrored(path))
            self._add_names(_texts_in(path), path.parent)

    def _add_names(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            if not Path(name).is_absolute() and _is_file(path := _absolute(folder, name)):
                self._copy(path, _mirrored(path))
            elif not Path(name).is_absolute() and _is_file(config := path / "config.json"):
                self._copy(config, _mirrored(config))
            elif named := _CLASS.fullmatch(name):
                # The top of the upload is on the Python path of every node.
                module, package = self._here / f"{named[1]}.py", self._here / named[1]
                for file in filter(_is_file, [module, *package.rglob("*.py")]):
                    self._copy(file, file.relative_to(self._here))

    def _copy(self, file: Path, place: Path) -> None:
        if file in self.files:
            return
        self._bytes += file.stat().st_size
        if self._bytes > MAX_BYTES:
            raise BadInput(
                f"{file}: a job's files may have {MAX_BYTES // 2**20} MiB in all. Put it on the "
                "cluster or in a store, and give its absolute path or URI."
            )
        try:
            (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, self.folder / place)
        except OSError as error:
            raise BadInput(f"{file}: cannot be uploaded: {error.strerror}") from None
        self.files.append(file)


def _mirrored(path: Path) -> Path:
    return "local-files" / path.relative_to(path.anchor)


def _absolute(folder: Path, name: str) -> Path:
    """Links are kept, since the names inside a linked file count from where the link is."""
    return Path(os.path.normpath(folder / name))


def _is_file(path: Path) -> bool:
    # `os.path`, unlike `Path`, answers for a name that is too long or not searchable.
    return os.path.isfile(path)  # noqa: PTH113


def _texts_in(source: Path | str) -> list[str]:
    """Of a file or a text. One that is not YAML has none, and the job says if it should be."""
    try:
        text = read_text(source) if isinstance(source, Path) else source
        return list(_texts(parse(text, "").root))
    except BadInput:
        return []


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)

"""The files that a script writes, and those beside it that it reads."""

import os
import re
from pathlib import Path

from stress.deployment.shell.syntax import Source
from stress.deployment.shell.values import Word, known_part, without_marks
from stress.errors import BadInput

_VARIABLE = re.compile(r"""(?:export )?(\w+)=(?:(["'])(.*?)\2|(.*))""")


def read_source(path: Path) -> str:
    """Raises `BadInput`."""
    # It imports pydantic, and triage follows scripts too, but reads no file.
    from stress.scenario.document import read_text

    return as_source(read_text(path))


def as_source(text: str) -> str:
    """A script or a manifest without what an editor or a web page may have put in it."""
    plain = re.sub(r"\r\n?", "\n", without_marks(text)).replace("\xa0", " ").replace("\0", "")
    return re.sub(r"(?m)^(```\w*[ \t]*$|\$ )", "", plain)


class Files:
    """Nothing is written to disk. With a `folder`, only that and the current one are read."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._written: dict[str, Word] = {}

    def write(self, name: str, content: Word, append: bool = False) -> None:
        before = self._written.get(_key(name)) if append else None
        self._written[_key(name)] = (
            before._replace(text=before.text + content.text) if before else content
        )

    def read(self, name: str) -> Word | None:
        """A path on another machine, or in a container, is looked for beside the launch."""
        if (written := self._written.get(_key(name))) or self._folder is None:
            return written
        roots = self._folder.resolve(), Path.cwd()
        for path in (self._folder / known_part(name), self._folder / _key(name)):
            if not os.path.isfile(path):  # noqa: PTH113
                continue
            if any(path.resolve().is_relative_to(root) for root in roots if root.name):
                try:
                    return Word(read_source(path), f"{os.path.relpath(path, self._folder)}:1")
                except BadInput:
                    return None
        return None


def variables_in(file: Word | None) -> dict[str, Word]:
    """Those of a file such as `.env`, as Compose reads it."""
    if file is None:
        return {}
    source, variables = Source.at(file.origin), {}
    for number, line in enumerate(file.text.split("\n"), source.line):
        if found := _VARIABLE.match(line.strip()):
            text = found[3] if found[2] else re.split(r"\s#", found[4])[0].strip()
            variables[found[1]] = Word(text, f"{source.file}:{number}")
    return variables


def _key(name: str) -> str:
    """A file that is mounted or copied elsewhere keeps its last name."""
    return name.rpartition("/")[2]

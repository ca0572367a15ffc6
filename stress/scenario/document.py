"""YAML as plain values, with the line that each came from."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path as FilePath
from typing import Any

import yaml

from stress.errors import BadInput
from stress.fields.problems import Path
from stress.fields.units import MaybeThousands

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 100_000
# Of all text, once aliases are expanded.
MAX_CHARACTERS = 4 * MAX_FILE_BYTES
_CORE = "tag:yaml.org,2002:"
# `1.10`, `007` and `on` mean just those characters here, whatever YAML would make of them.
_TEXT = (("name",), ("description",), ("env",), ("topology", "hosts"), ("topology", "labels"))
_ARGUMENTS = (("inject",), ("heal",))
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass
class Document:
    """A tree of dicts, lists and scalars. `origins` has a "file:line" or a flag for each path."""

    source: str
    root: Any = None
    origins: dict[Path, str] = field(default_factory=dict)

    def origin(self, path: Path) -> str:
        """Where `path` was written or, if it was not, the nearest section around it."""
        for length in range(len(path), -1, -1):
            if path[:length] in self.origins:
                return self.origins[path[:length]]
        return self.source


def dotted(path: Path) -> str:
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return printable(text.removeprefix("."))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def read_text(path: FilePath) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    return decode(data, str(path))


def decode(data: bytes, source: str) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{source}: is larger than the limit of {MAX_FILE_BYTES} bytes")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}:{line}: is not UTF-8 text; save the file as UTF-8") from None


def parse(text: str, source: str, at: Path = (), numbered: bool = True) -> Document:
    """Parse `text` as the value at `at`."""
    builder = _Builder(Document(source), numbered)
    try:
        builder.refuse_excess(text)
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        hint = _hint(problem, text)
        raise BadInput(f"{builder.place(mark)}: not valid YAML: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput(f"{source}:{line}: not valid YAML: {error.reason}") from None
    if node is not None:
        builder.document.origins[at] = builder.place(node.start_mark)
        builder.document.root = builder.build(node, at)
    return builder.document


def _hint(problem: str, text: str) -> str:
    """What an editor, or a copy from a web page, may have put there unseen."""
    if "'\\t'" in problem:
        return " (indent with spaces, not tabs)"
    if "'`'" in problem:
        return " (take out the ``` lines)"
    if (at := text.find("\xa0")) >= 0:
        line = text.count("\n", 0, at) + 1
        return f" (line {line} has a no-break space: use a plain one)"
    return ""


def _lacks_a_colon(key: yaml.Node, value: yaml.Node) -> bool:
    """YAML reads `{nodes:2}` as the key "nodes:2" with no value, which would count as left out."""
    return ":" not in (key.end_mark.buffer or "")[key.end_mark.pointer : value.start_mark.pointer]


def _not_a_pair(entry: str) -> str:
    if pair := re.fullmatch(r"([\w.]+) ?[:=] ?(.+)", entry):
        meant = f"{pair[1]}: {pair[2]}"
        return f"{entry!r:.60} needs a colon and a space. Write {meant!r:.60}"
    return f"{entry!r:.60} has no value. Write KEY: VALUE, and quote a text that has a comma"


def _is_text(path: Path) -> bool:
    if path[:1] == ("soak",):
        is_drawn = any(str(part).startswith("env.") for part in path)
        return is_drawn and not {"weights", "min", "max", "multiple_of"} & set(path)
    return any(path[: len(prefix)] == prefix for prefix in _TEXT) or path[2:3] in _ARGUMENTS


class _Builder:
    def __init__(self, document: Document, numbered: bool) -> None:
        self.document = document
        self._numbered = numbered
        self._values = self._characters = 0

    def place(self, mark: Any) -> str:
        source = self.document.source
        return f"{source}:{mark.line + 1}" if self._numbered and mark else source

    def refuse_excess(self, text: str) -> None:
        """PyYAML composes slowly and by recursion, so limits are held on its flat events first."""
        try:
            self._count_events(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        except (yaml.YAMLError, UnicodeError):
            # The quick parser refuses a little more than the one that has the last word.
            self._count_events(yaml.parse(text, yaml.SafeLoader))

    def _count_events(self, events: Iterable[Any]) -> None:
        depth = nodes = 0
        for event in events:
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            nodes += isinstance(event, yaml.NodeEvent)
            if depth > MAX_DEPTH:
                raise BadInput(f"{self.place(event.start_mark)}: nests over {MAX_DEPTH} deep")
            # A value may have a key, which is a node too.
            if nodes > 2 * MAX_VALUES:
                raise BadInput(f"{self.place(event.start_mark)}: has over {MAX_VALUES} values")

    def build(self, node: yaml.Node, path: Path, merges: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) + merges > MAX_DEPTH:
            limit = f"{MAX_VALUES} values and {MAX_DEPTH} levels"
            raise BadInput(f"{self.place(node.start_mark)}: expands past the limit of {limit}")
        if isinstance(node, yaml.CollectionNode) and node.flow_style:
            self._refuse_split_numbers(node, path)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, merges)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.document.origins[(*path, index)] = self.place(item.start_mark)
            return [self.build(item, (*path, i), merges) for i, item in enumerate(node.value)]
        return self._scalar(node, path)

    def _refuse_split_numbers(self, node: yaml.CollectionNode, path: Path) -> None:
        """Within brackets a comma ends a value, so `{steps: 10,000}` would be ten steps."""
        if isinstance(node, yaml.MappingNode):
            entries = itertools.pairwise(node.value)
            pairs = [(left, key) for (_, left), (key, value) in entries if value.value == ""]
            rest = r"\d.*"
        else:
            # `[8,192]` is two numbers, as far as anyone can tell.
            pairs, rest = list(itertools.pairwise(node.value)), r"0\d\d"
        for left, right in pairs:
            touch = left.end_mark.index + 1 == right.start_mark.index
            number = f"{left.value},{right.value}"
            if touch and re.fullmatch(rf"\d+,{rest}", number):
                raise BadInput(
                    f"{self.place(left.start_mark)}: {dotted(path) or 'scenario'}: "
                    f"{number!r:.60} is cut in two by its comma. Write 10000 or 10k, and 1.5"
                )

    def _mapping(self, node: yaml.MappingNode, path: Path, merges: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = self.place(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise BadInput(f"{where}: {dotted(path) or 'scenario'}: a key must be a name")
            if node.flow_style and _lacks_a_colon(key, value):
                raise BadInput(f"{where}: {dotted(path) or 'scenario'}: {_not_a_pair(key.value)}")
            if key.tag == _CORE + "merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise BadInput(f"{where}: '<<' takes a mapping or a list of them")
                    merged = {**self.build(base, path, merges + 1), **merged}
                continue
            self._count_text(key)
            here = (*path, key.value)
            if key.value in own:
                raise BadInput(f"{where}: {dotted(here)}: is given twice")
            self.document.origins[here] = where
            own[key.value] = self.build(value, here, merges)
        return {**merged, **own}

    def _count_text(self, node: yaml.Node) -> None:
        self._characters += len(node.value)
        if self._characters > MAX_CHARACTERS:
            limit = f"{MAX_CHARACTERS} characters"
            raise BadInput(f"{self.place(node.start_mark)}: expands past the limit of {limit}")

    def _scalar(self, node: yaml.Node, path: Path) -> Any:
        text: str = node.value
        self._count_text(node)
        if not node.tag.startswith(_CORE) or "python" in node.tag:
            raise BadInput(f"{self.place(node.start_mark)}: {dotted(path)}: tags are not allowed")
        tag = node.tag.removeprefix(_CORE)
        if tag == "null":
            return None
        if _is_text(path):
            return text
        try:
            # Decimal only: YAML 1.1 would read `010` as 8 and `1:30` as 90.
            if tag == "int":
                return int(text, 16 if "0x" in text else 10)
            if tag == "float":
                return (MaybeThousands if re.fullmatch(r"[1-9]\d?\d?\.000", text) else float)(text)
        except ValueError:
            return text
        return _BOOLEANS.get(text.lower(), text) if tag == "bool" else text

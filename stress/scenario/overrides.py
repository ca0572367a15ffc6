"""`--set a.b=v`."""

import re
from typing import Any

from stress.errors import BadInput
from stress.fields.problems import Path
from stress.scenario.document import MAX_DEPTH, Document, dotted, parse, printable

_ENDS = {("workload", "steps"): "duration", ("workload", "duration"): "steps"}
# The key that a section's one-word form stands for.
_SHORT_FORMS: dict[Path, str] = {
    ("model",): "preset",
    ("workload", "routing"): "kind",
    ("workload", "scheduler"): "preset",
}


def apply_override(document: Document, override: str) -> None:
    source = f"--set {printable(override)[:80]}"
    key, equals, text = override.partition("=")
    parts = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise BadInput(f"{source}: expected KEY=VALUE, such as workload.steps=50")
    path: Path = tuple(int(part) if re.fullmatch("[0-9]{1,9}", part) else part for part in parts)
    if path[0] == "env" and len(path) == 2 and text not in ("null", "~"):
        # A variable's value is text as typed, even `^mlx5_0,mlx5_1:1` or `[a]`.
        change = Document(source, text, {path: source})
    else:
        change = parse(text, source, at=path, numbered=False)

    parent = _parent(document, path, source)
    _put(parent, path, change.root, source)
    if path in _ENDS and change.root is not None:
        parent.pop(_ENDS[path], None)
    kept = {key: at for key, at in document.origins.items() if key[: len(path)] != path}
    document.origins = {**kept, **change.origins, path: source}


def _parent(document: Document, path: Path, source: str) -> Any:
    parent = document.root
    for length, part in enumerate(path[:-1], start=1):
        here = path[:length]
        child = _get(parent, part)
        if child is None:
            child = [] if isinstance(path[length], int) else {}
            document.origins[here] = source
        elif isinstance(child, str) and here in _SHORT_FORMS:
            child = {_SHORT_FORMS[here]: child}
        _put(parent, here, child, source)
        parent = child
    return parent


def _get(parent: Any, part: str | int) -> Any:
    if isinstance(parent, list) and isinstance(part, int):
        return parent[part] if part < len(parent) else None
    return parent.get(part) if isinstance(parent, dict) else None


def _put(parent: Any, path: Path, value: Any, source: str) -> None:
    part, name = path[-1], dotted(path[:-1]) or "the scenario"
    if isinstance(parent, dict) and isinstance(part, str):
        parent[part] = value
    elif isinstance(parent, list) and isinstance(part, int):
        if part > len(parent):
            raise BadInput(f"{source}: {name} has {len(parent)} entries, so no entry {part}")
        parent[part : part + 1] = [value]
    elif isinstance(parent, list):
        raise BadInput(f"{source}: {name} is a list: give an index, as in {name}.0.{part}")
    else:
        raise BadInput(f"{source}: {name} has no part '{printable(str(part))}'")

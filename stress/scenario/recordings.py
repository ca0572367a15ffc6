"""Puts a request trace and a table of expert loads into the scenario that names them."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from stress.errors import BadInput
from stress.fields.units import fold_case
from stress.scenario.document import MAX_FILE_BYTES, MAX_VALUES, Document, dotted, printable
from stress.scenario.loads import read_loads
from stress.scenario.numerals import MARKS
from stress.scenario.traces import UNITS_MS, read_trace

# The share of a scenario's limits that recorded loads may take.
_ROOM = 0.9


def inline_recordings(document: Document, folder: Path) -> None:
    """Nodes have no copy of the files, and a run's folder must replay without them."""
    trace = ""
    if requests := _section(document, "requests", "trace"):
        mark = _choice(document, "requests", "decimal_mark", MARKS)
        unit = _choice(document, "requests", "time_unit", UNITS_MS)
        with _file(document, folder, "requests", "trace") as path:
            requests["trace"] = read_trace(path, MARKS.get(mark or ""), unit)
            trace = requests["trace"]["rows"]
    if routing := _section(document, "routing", "loads"):
        mark = _choice(document, "routing", "decimal_mark", MARKS)
        with _file(document, folder, "routing", "loads") as path:
            routing["loads"] = read_loads(path, MARKS.get(mark or ""))
            text = json.dumps(routing["loads"])
            size = (len(text) + len(trace)) / MAX_FILE_BYTES
            if max(size, text.count(",") / MAX_VALUES) > _ROOM:
                raise BadInput(f"{path}: is too much for a stored scenario: keep fewer layers")


def _section(document: Document, name: str, key: str) -> dict[str, Any]:
    """The section of `workload` if its `key` names a file, and else nothing."""
    workload = document.root.get("workload")
    section = workload.get(name) if isinstance(workload, dict) else None
    return section if isinstance(section, dict) and isinstance(section.get(key), str) else {}


def _choice(document: Document, name: str, key: str, valid: Collection[str]) -> str | None:
    if (value := document.root["workload"][name].get(key)) is None:
        return None
    word: str = fold_case(str(value))
    if word not in valid:
        at = ("workload", name, key)
        raise BadInput(f"{document.origin(at)}: {dotted(at)}: expected {' or '.join(valid)}")
    return word


@contextlib.contextmanager
def _file(document: Document, folder: Path, name: str, key: str) -> Iterator[Path]:
    """The file that a key names. An error in reading it says where the key is."""
    at = ("workload", name, key)
    origin = document.origin(at)
    base = Path() if origin.startswith("--set") else folder
    try:
        yield base / document.root["workload"][name][key]
    except BadInput as error:
        raise BadInput(f"{origin}: {dotted(at)}: {printable(str(error))}") from None

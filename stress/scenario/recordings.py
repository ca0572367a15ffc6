"""Puts a request trace and a table of expert loads into the scenario that names them."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from stress.errors import BadInput
from stress.scenario import tables
from stress.scenario.document import Document, dotted, printable
from stress.scenario.requests import MAX_LENGTH

# As many as fit a resolved scenario.
MAX_TRACE_ROWS = 30_000
_TRACE_COLUMNS: dict[str, tuple[str, ...]] = {
    "time": ("time", "times", "timems", "timestampms", "timestamp", "arrivaltime"),
    "input length": (
        "inputlength",
        "contexttokens",
        "requesttokens",
        "inputtokens",
        "prompttokens",
        "prompt",
    ),
    "output length": (
        "outputlength",
        "generatedtokens",
        "responsetokens",
        "outputtokens",
        "completiontokens",
        "output",
    ),
}
_LOAD_COLUMNS = {"expert": ("expert", "expertid"), "load": ("load", "count", "tokens")}
_DATE = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d:\d\d(?::\d\d)?)([.,]\d+)?\s*(.*)")


def inline_recordings(document: Document, folder: Path) -> None:
    """Nodes have no copy of the files, and a run's folder must replay without them."""
    readers: dict[tuple[str, str], Callable[[Path], Any]] = {
        ("requests", "trace"): read_trace,
        ("routing", "loads"): read_loads,
    }
    workload = document.root.get("workload")
    for (name, key), read in readers.items():
        section = workload.get(name) if isinstance(workload, dict) else None
        if isinstance(section, dict) and isinstance(section.get(key), str):
            path = ("workload", name, key)
            origin = document.origin(path)
            try:
                section[key] = read(
                    (Path() if origin.startswith("--set") else folder) / section[key]
                )
            except BadInput as error:
                raise BadInput(f"{origin}: {dotted(path)}: {printable(str(error))}") from None


def read_trace(path: Path) -> dict[str, str]:
    rows: list[tuple[float, int, int]] = []
    unit_ms = None
    for line, found in itertools.islice(tables.records(path, _TRACE_COLUMNS), MAX_TRACE_ROWS + 1):
        (clock, when), (prompt_name, prompt), (_, output) = found.values()
        unit_ms = unit_ms or _unit_ms(clock, prompt_name, when)
        place = f"{path}:{line}"
        rows.append(
            (_time_ms(place, when, unit_ms), _length(place, prompt), _length(place, output))
        )
    if not rows:
        raise BadInput(f"{path}: holds no request")
    cut = f", cut after {MAX_TRACE_ROWS:,} requests" if len(rows) > MAX_TRACE_ROWS else ""
    rows = sorted(rows[:MAX_TRACE_ROWS], key=lambda row: row[0])
    words = (f"{round(time_ms - rows[0][0])},{prompt},{output}" for time_ms, prompt, output in rows)
    return {"source": f"{path.name}{cut}", "rows": " ".join(words)}


def read_loads(path: Path) -> list[float]:
    """One load for each expert. Rows, such as one for each layer, are added up."""
    lines = list(tables.lines_of(path))
    if lines and lines[0][1].lstrip().startswith(("[", "{")):
        rows = _json_loads(path, "\n".join(line for _, line in lines))
    elif any(re.search("[a-df-zA-DF-Z]", line) for _, line in lines[:1]):
        return _named_loads(path)
    else:
        rows = [
            [_load(f"{path}:{n}", cell) for cell in tables.cells_of(t, tables.delimiter_of(t))]
            for n, t in ((n, line.strip(" ,;\t")) for n, line in lines)
        ]
        rows = [[row[0] for row in rows]] if all(len(row) == 1 for row in rows) else rows
        # A data frame is saved with the experts' indices as its header.
        rows = rows[1:] if len(rows) > 1 and rows[0] == list(range(len(rows[0]))) else rows
    if len({len(row) for row in rows}) != 1:
        raise BadInput(f"{path}: expected rows of one length, with a load for each expert")
    return [sum(column) for column in zip(*rows, strict=True)]


def _named_loads(path: Path) -> list[float]:
    loads: dict[int, float] = {}
    for line, found in tables.records(path, _LOAD_COLUMNS):
        expert, load = (_load(f"{path}:{line}", value) for _, value in found.values())
        if expert % 1 or expert >= 2**13:
            raise BadInput(f"{path}:{line}: {expert:g} is not an expert's index")
        loads[int(expert)] = loads.get(int(expert), 0.0) + load
    return [loads.get(expert, 0.0) for expert in range(max(loads, default=-1) + 1)]


def _json_loads(path: Path, text: str) -> list[list[float]]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: is not JSON: {error}") from None
    rows: list[Any] = [data.get("logical_count") if isinstance(data, dict) else data]
    while all(isinstance(row, list) and row and isinstance(row[0], list) for row in rows):
        rows = [inner for row in rows for inner in row]
    if not all(isinstance(row, list) for row in rows):
        raise BadInput(f"{path}: expected lists of numbers, by themselves or as logical_count")
    return [[_load(str(path), value) for value in row] for row in rows]


def _load(place: str, value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip()):
        raise BadInput(f"{place}: {value} may mean thousands: take the point out, or add a 0")
    try:
        return tables.number_of(value)
    except ValueError:
        raise BadInput(f"{place}: expected a number of 0 or more, got {value!r:.60}") from None


def _length(place: str, value: Any) -> int:
    """BurstGPT logs a failed request with no output. It still costs a prefill and one token."""
    number = _load(place, value)
    if number % 1 or number > MAX_LENGTH:
        raise BadInput(f"{place}: expected a whole number up to {MAX_LENGTH}, got {value!r:.60}")
    return max(1, int(number))


def _unit_ms(clock: str, prompt_name: str, first: Any) -> float:
    """The unit of a column of numbers, from its name or the size of its first value."""
    if clock.endswith("ms"):
        return 1.0
    with contextlib.suppress(ValueError):
        for unit_ms in (1e3, 1.0, 1e-3, 1e-6):
            # Unix times from 2001 to 2096 have a size of their own in each unit.
            if 1e12 <= tables.number_of(first) * unit_ms < 4e12:
                return unit_ms
    # Mooncake counts milliseconds, and BurstGPT seconds.
    return 1.0 if (clock, prompt_name) == ("timestamp", "inputlength") else 1e3


def _time_ms(place: str, value: Any, unit_ms: float) -> float:
    text = str(value).strip()
    date = _DATE.fullmatch(text)
    if date is None and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise BadInput(f"{place}: the comma in {text} may mark decimals or thousands: take it out")
    try:
        if date is None:
            return tables.number_of(text) * unit_ms
        year, month, day, clock, fraction, zone = date.groups()
        zone = "" if zone in ("Z", "UTC") else zone
        moment = datetime.fromisoformat(f"{year}-{month}-{day}T{clock}{zone}")
        seconds = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except ValueError:
        wanted = "a number, or a date such as 2024-05-10 00:00:01.5"
        raise BadInput(f"{place}: expected {wanted}, got {value!r:.60}") from None
    return 1000 * (seconds + float(f"0.{(fraction or '.0')[1:]}"))

"""Puts a request trace and a table of expert loads into the scenario that names them."""

import contextlib
import itertools
import re
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from stress.errors import BadInput
from stress.fields.units import MAX_LENGTH, fold_case, parse_seconds
from stress.scenario import tables
from stress.scenario.document import Document, dotted, printable
from stress.scenario.loads import amount, read_loads
from stress.scenario.numerals import MARKS, decimal_mark, is_number, number_of, unsure_mark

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
# The years 2009 to 2064, as a spreadsheet counts days.
_SHEET_DAYS = (40_000, 60_000)
_DATE = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d:\d\d(?::\d\d)?)([.,]\d+)?\s*(.*)")


def inline_recordings(document: Document, folder: Path) -> None:
    """Nodes have no copy of the files, and a run's folder must replay without them."""
    readers: dict[tuple[str, str], Callable[[Path, str | None], Any]] = {
        ("requests", "trace"): read_trace,
        ("routing", "loads"): read_loads,
    }
    workload = document.root.get("workload")
    for (name, key), read in readers.items():
        section = workload.get(name) if isinstance(workload, dict) else None
        if isinstance(section, dict) and isinstance(section.get(key), str):
            path = ("workload", name, key)
            origin = document.origin(path)
            base = Path() if origin.startswith("--set") else folder
            mark = section.get("decimal_mark")
            if mark is not None and fold_case(str(mark)) not in MARKS:
                at = ("workload", name, "decimal_mark")
                raise BadInput(f"{document.origin(at)}: {dotted(at)}: expected point or comma")
            try:
                section[key] = read(base / section[key], MARKS.get(fold_case(mark)))
            except BadInput as error:
                raise BadInput(f"{origin}: {dotted(path)}: {printable(str(error))}") from None


def read_trace(path: Path, mark: str | None = None) -> dict[str, str]:
    records = list(itertools.islice(tables.records(path, _TRACE_COLUMNS), MAX_TRACE_ROWS + 1))
    if not records:
        raise BadInput(f"{path}: holds no request")
    mark = mark or decimal_mark(value for _, found in records for _, value in found.values())
    (clock, first), (prompt_name, _), _ = records[0][1].values()
    unit_ms = _unit_ms(clock, prompt_name, first)
    if (clock, prompt_name) == ("timestamp", "contexttokens"):
        _refuse_sheet_days(path, [found["time"][1] for _, found in records])
    rows: list[tuple[float, int, int]] = []
    for line, found in records:
        place, (when, prompt, output) = f"{path}:{line}", (value for _, value in found.values())
        time_ms = _time_ms(place, when, unit_ms, mark)
        rows.append((time_ms, _length(place, prompt, mark), _length(place, output, mark)))
    cut = f", cut after {MAX_TRACE_ROWS:,} requests" if len(rows) > MAX_TRACE_ROWS else ""
    rows = sorted(rows[:MAX_TRACE_ROWS], key=lambda row: row[0])
    words = (f"{round(time_ms - rows[0][0])},{prompt},{output}" for time_ms, prompt, output in rows)
    return {"source": f"{path.name}{cut}", "rows": " ".join(words)}


def _refuse_sheet_days(path: Path, times: list[Any]) -> None:
    """Azure's times are dates. Saved as numbers they count days, and would pass for seconds."""
    days = [number_of(time) for time in times] if all(map(is_number, times)) else [0.0]
    if _SHEET_DAYS[0] <= min(days) < max(days) < min(_SHEET_DAYS[1], min(days) + 10):
        raise BadInput(
            f"{path}: {times[0]} may be a spreadsheet's count of days: save the column as dates, "
            "such as 2024-05-10 00:00:01.5, or call it time if it holds seconds"
        )


def _length(place: str, value: Any, mark: str | None) -> int:
    """BurstGPT logs a failed request with no output. It still costs a prefill and one token."""
    # A length is whole, so `1,234` can only be thousands.
    is_thousands = unsure_mark(value) == "," and not value.strip().endswith("000")
    number = amount(place, value, "." if is_thousands else mark)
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
            if 1e12 <= number_of(first) * unit_ms < 4e12:
                return unit_ms
    # Mooncake counts milliseconds, and BurstGPT seconds.
    return 1.0 if (clock, prompt_name) == ("timestamp", "inputlength") else 1e3


def _time_ms(place: str, value: Any, unit_ms: float, mark: str | None) -> float:
    text = str(value).strip()
    date = _DATE.fullmatch(text)
    if mark is None and unsure_mark(text) == ",":
        raise BadInput(
            f"{place}: the comma in {text} may mark decimals or thousands: "
            "beside the file's name, give decimal_mark: comma or point"
        )
    try:
        if date is None and re.fullmatch(r"[\d_.]+\s*(?!k)[a-zµ]+", text):
            return 1000 * parse_seconds(text)
        if date is None:
            return number_of(value, mark) * unit_ms
        year, month, day, clock, fraction, zone = date.groups()
        zone = "" if zone in ("Z", "UTC") else zone
        moment = datetime.fromisoformat(f"{year}-{month}-{day}T{clock}{zone}")
        seconds = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except ValueError:
        wanted = "a number, or a date such as 2024-05-10 00:00:01.5"
        raise BadInput(f"{place}: expected {wanted}, got {value!r:.60}") from None
    return 1000 * (seconds + float(f"0.{(fraction or '.0')[1:]}"))

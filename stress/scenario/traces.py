"""Reads a trace of requests, and works out the unit of its times."""

import itertools
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from stress.errors import BadInput
from stress.fields.units import MAX_LENGTH, parse_seconds
from stress.scenario import tables
from stress.scenario.loads import amount
from stress.scenario.numerals import decimal_mark, number_of, unsure_mark

# As many as fit a resolved scenario.
MAX_TRACE_ROWS = 30_000
UNITS_MS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_NAMES = {
    "time": "time times timems timeus timens timestamps timestampms timestampus timestampns "
    "timestamp arrivaltime arrivaltimes arrivaltimems arrivedat starttimes",
    "input length": "inputlength contexttokens requesttokens inputtokens prompttokens "
    "numprefilltokens inputlens prompt",
    "output length": "outputlength generatedtokens responsetokens outputtokens completiontokens "
    "numdecodetokens outputlens output",
}
_COLUMNS = {key: tuple(names.split()) for key, names in _NAMES.items()}
# Requests that are this far apart on average are likelier timed in milliseconds than in seconds.
_MS_GAP = 50
# The years 2009 to 2064, as a spreadsheet counts days.
_SHEET_DAYS = (40_000, 60_000)
_DATE = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d:\d\d(?::\d\d)?)([.,]\d+)?\s*(.*)")


class _Row(NamedTuple):
    time: float
    has_unit: bool
    prompt: int
    output: int
    hashes: Any


def read_trace(path: Path, mark: str | None = None, unit: str | None = None) -> dict[str, str]:
    """The keys of `Trace`. `unit` is that of the times, if the user gave one."""
    found = tables.records(path, _COLUMNS, optional=("hashids",))
    records = list(itertools.islice(found, MAX_TRACE_ROWS + 1))
    is_cut, records = len(records) > MAX_TRACE_ROWS, records[:MAX_TRACE_ROWS]
    if records and records[0][1]["time"][0] == "starttimes":
        # `vllm bench` leaves the time at 0 if it never sent the request.
        records = [one for one in records if one[1]["time"][1] != 0] or records
    if not records:
        raise BadInput(f"{path}: holds no request")
    mark = mark or decimal_mark(row[key][1] for _, row in records for key in _COLUMNS)
    rows = [
        _Row(
            *_time(f"{path}:{line}", row["time"][1], mark),
            _length(f"{path}:{line}", row["input length"][1], mark),
            _length(f"{path}:{line}", row["output length"][1], mark),
            row.get("hashids", (None, None))[1],
        )
        for line, row in records
    ]
    names = records[0][1]["time"][0], records[0][1]["input length"][0]
    notes = [path.name]
    if bare := [row for row in rows if not row.has_unit]:
        unit = unit or _unit_of(path, names, bare)
        notes.append(f"with times in {_UNIT_NAMES[unit]}")
    notes += [f"cut after {MAX_TRACE_ROWS:,} requests"] * is_cut
    timed = [(row.time * (1 if row.has_unit else UNITS_MS[unit or "s"]), row) for row in rows]
    timed.sort(key=lambda one: one[0])
    words = (f"{round(ms - timed[0][0])},{row.prompt},{row.output}" for ms, row in timed)
    return {"source": ", ".join(notes), "rows": " ".join(words)}


def _unit_of(path: Path, names: tuple[str, str], rows: list[_Row]) -> str:
    """From the names of the time and the input length, or else from the times themselves."""
    times = [row.time for row in rows]
    if names == ("timestamp", "contexttokens"):
        _refuse_sheet_days(path, times)
    if named := re.fullmatch(r"(?:timestamp|arrivaltime|time)(ms|us|ns)", names[0]):
        return named[1]
    for unit, unit_ms in UNITS_MS.items():
        # Unix times from 2001 to 2096 have a size of their own in each unit.
        if 1e12 <= times[0] * unit_ms < 4e12:
            return unit
    if not names[0].startswith(("timestamp", "arrivaltime")) or names[1] == "requesttokens":
        return "s"
    # Mooncake counts whole milliseconds, and `vllm bench` has the same keys but counts seconds.
    is_whole = not any(time % 1 for time in times)
    has_its_keys = names == ("timestamp", "inputlength")
    if has_its_keys and is_whole and _has_blocks(rows, 512) and not _has_blocks(rows, 16):
        return "ms"
    likely = "ms" if has_its_keys and is_whole and not _has_blocks(rows, 16) else "s"
    span = max(times) - min(times)
    if span and (likely == "ms") != (span / (len(times) - 1) >= _MS_GAP):
        raise BadInput(
            f"{path}: its {len(times):,} requests span {span:,.12g}, and the format does not say "
            "of what: beside the file's name, give time_unit: s, ms, us or ns"
        )
    return likely


def _has_blocks(rows: list[_Row], tokens: int) -> bool:
    """Whether each prompt has a hash for each block of this many tokens."""
    return all(
        isinstance(row.hashes, list) and abs(len(row.hashes) - row.prompt / tokens) <= 1
        for row in rows
    )


def _refuse_sheet_days(path: Path, days: list[float]) -> None:
    """Azure's times are dates. Saved as numbers they count days, and would pass for seconds."""
    if _SHEET_DAYS[0] <= min(days) < max(days) < min(_SHEET_DAYS[1], min(days) + 10):
        raise BadInput(
            f"{path}: {days[0]} may be a spreadsheet's count of days: save the column as dates, "
            "such as 2024-05-10 00:00:01.5, or give time_unit: s if it holds seconds"
        )


def _length(place: str, value: Any, mark: str | None) -> int:
    """BurstGPT logs a failed request with no output. It still costs a prefill and one token."""
    # A length is whole, so `1,234` can only be thousands.
    is_thousands = unsure_mark(value) == "," and not value.strip().endswith("000")
    number = amount(place, value, "." if is_thousands else mark)
    if number % 1 or number > MAX_LENGTH:
        raise BadInput(f"{place}: expected a whole number up to {MAX_LENGTH}, got {value!r:.60}")
    return max(1, int(number))


def _time(place: str, value: Any, mark: str | None) -> tuple[float, bool]:
    """A bare number, or milliseconds if the cell has a unit of its own, and which of the two."""
    text = str(value).strip()
    date = _DATE.fullmatch(text)
    if mark is None and unsure_mark(text) == ",":
        raise BadInput(
            f"{place}: the comma in {text} may mark decimals or thousands: "
            "beside the file's name, give decimal_mark: comma or point"
        )
    try:
        if date is None and re.fullmatch(r"[\d_.]+\s*(?!k)[a-zµ]+", text):
            return 1000 * parse_seconds(text), True
        if date is None:
            return number_of(value, mark), False
        year, month, day, clock, fraction, zone = date.groups()
        zone = "" if zone in ("Z", "UTC") else zone
        moment = datetime.fromisoformat(f"{year}-{month}-{day}T{clock}{zone}")
        seconds = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except ValueError:
        wanted = "a number, or a date such as 2024-05-10 00:00:01.5"
        raise BadInput(f"{place}: expected {wanted}, got {value!r:.60}") from None
    return 1000 * (seconds + float(f"0.{(fraction or '.0')[1:]}")), True

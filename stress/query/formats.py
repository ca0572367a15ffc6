"""Writes rows as a table, CSV or JSON. What a log or a scenario said stays text in each."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from rich.cells import cell_len

from stress.scenario.document import printable

MAX_TABLE_ROWS = 1000
_MAX_CELL_CHARACTERS = 200
_FORMULA_STARTS = ("=", "+", "-", "@")
# What a terminal would act on: control characters other than tabs and line ends, and the marks
# that reorder text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")

Rows = Iterable[Sequence[Any]]


def write_table(columns: Sequence[str], rows: Rows, out: TextIO) -> bool:
    """Whether all of it was shown. A row is one line, however narrow the terminal."""
    head = list(itertools.islice(rows, MAX_TABLE_ROWS + 1))
    shown = head[:MAX_TABLE_ROWS]
    texts = [[printable(_shown(value)) for value in row] for row in [columns, *shown]]
    lines = [[_shortened(text) for text in row] for row in texts]
    is_whole = len(head) == len(shown) and lines == texts
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = [any(type(row[at]) in (int, float) for row in shown) for at in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        cells = map(_padded, line, widths, numeric)
        out.write("  ".join(cells).rstrip() + "\n")
    return is_whole


def write_csv(columns: Sequence[str], rows: Rows, out: TextIO) -> None:
    writer = csv.writer(out)
    for row in itertools.chain([columns], rows):
        writer.writerow(map(_cell, row))


def write_json(columns: Sequence[str], rows: Rows, about: Mapping[str, Any], out: TextIO) -> None:
    """One document, written a row at a time."""
    out.write(json.dumps({**about, "columns": columns}).removesuffix("}") + ', "rows": [')
    for number, row in enumerate(rows):
        named = _finite(dict(zip(columns, row, strict=True)))
        out.write(f"{',' if number else ''}\n  {json.dumps(named)}")
    out.write("\n]}\n")


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"
    return _text(value)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[: _MAX_CELL_CHARACTERS - 3]}..."


def _padded(text: str, width: int, to_the_right: bool) -> str:
    gap = " " * (width - cell_len(text))
    return gap + text if to_the_right else text + gap


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads it."""
    if isinstance(value, float) and not math.isfinite(value):
        value = str(value)
    text = _CONTROLS.sub(lambda found: printable(found[0]), _text(value))
    is_risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_risky and isinstance(value, str) else text


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

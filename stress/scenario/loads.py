"""Reads a table of expert loads."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Any

from stress.errors import BadInput
from stress.fields.strict_json import parse_json
from stress.scenario import tables
from stress.scenario.numerals import decimal_mark, is_number, number_of, unsure_mark

MAX_TABLE_BYTES = 64 * 2**20
_MAX_EXPERTS = 2**13
_COLUMNS = {"expert": ("expert", "expertid"), "load": ("load", "count", "tokens")}
_ROW_LABELS = ("", "layer", "layerid", "step")

# Where a cell is, the expert that it counts for, and what it holds.
Cell = tuple[str, int, Any]


def read_loads(path: Path, mark: str | None = None) -> list[float]:
    """One load for each expert. Rows, such as one for each layer, are added up."""
    lines = list(tables.lines_of(path, MAX_TABLE_BYTES))
    if lines and lines[0][1].lstrip().startswith(("[", "{")):
        cells = _json_cells(path, "\n".join(line for _, line in lines))
    elif tables.header_of(lines, _COLUMNS):
        cells = _named_cells(path)
    else:
        cells = _grid_cells(path, lines)
    if not cells:
        raise BadInput(f"{path}: holds no load")
    mark = mark or _mark_of(cells)
    loads = [0.0] * (1 + max(expert for _, expert, _ in cells))
    for place, expert, value in cells:
        loads[expert] += amount(place, value, mark)
    return loads


def amount(place: str, value: Any, mark: str | None) -> float:
    if mark is None and unsure_mark(value) == ".":
        raise BadInput(
            f"{place}: {value} may mean thousands, and no other number in the file settles it: "
            "beside the file's name, give decimal_mark: point, or comma if it does"
        )
    try:
        return number_of(value, mark)
    except ValueError:
        raise BadInput(f"{place}: expected a number of 0 or more, got {value!r:.60}") from None


def _mark_of(cells: list[Cell]) -> str | None:
    texts = {value.strip() for _, _, value in cells if isinstance(value, str)}
    if shown := decimal_mark(texts):
        return shown
    # Some languages leave 1234 ungrouped, but none that groups leaves 12345.
    never_groups = any(re.fullmatch(r"[1-9]\d{4,}", text) for text in texts)
    # Loads count only against each other, so it is all one if each may be read both ways.
    all_alike = all(unsure_mark(text) == "." for text in texts - {"0"})
    return "." if never_groups or all_alike else None


def _named_cells(path: Path) -> list[Cell]:
    cells = []
    for line, found in tables.records(path, _COLUMNS):
        (_, named), (_, load) = found.values()
        expert = amount(f"{path}:{line}", named, ".")
        if expert % 1 or expert >= _MAX_EXPERTS:
            raise BadInput(f"{path}:{line}: {expert:g} is not an expert's index")
        cells.append((f"{path}:{line}", int(expert), load))
    return cells


def _grid_cells(path: Path, lines: list[tuple[int, str]]) -> list[Cell]:
    """Numbers in a row, a column or a grid, under any title and header."""
    rows = [(f"{path}:{number}", _cells_of(line)) for number, line in lines]
    above = [cells for _, cells in itertools.takewhile(lambda row: not _is_data(row[1]), rows)]
    rows = rows[len(above) :]
    if not rows:
        wanted = "numbers, or CSV with the columns expert and load"
        raise BadInput(f"{path}: holds no load: expected {wanted}")
    # A data frame is saved with the experts' indices as its header, and often with row labels.
    if len(rows) > 1 and len(rows[0][1]) > 1 and _are_indices(rows[0][1]):
        above.append(rows.pop(0)[1])
    header = above[-1] if above else []
    names = set(map(tables.name_of, header))
    if names & set(_COLUMNS["expert"]) and len(header) == len(rows[0][1]):
        raise BadInput(f"{path}: has a column of experts, and none called load, count or tokens")
    if len(header) > 1 and tables.name_of(header[0]) in _ROW_LABELS:
        rows = [(place, cells[len(cells) == len(header) :]) for place, cells in rows]
    # A sheet may leave its first columns empty.
    rows = [(at, list(itertools.dropwhile(lambda c: not c, cells))) for at, cells in rows]
    if all(len(cells) == 1 for _, cells in rows):
        return [(place, expert, cells[0]) for expert, (place, cells) in enumerate(rows)]
    return _by_column(rows)


def _cells_of(line: str) -> list[str]:
    """Empty cells at the start are kept, since the one above the row labels is such a cell."""
    inner = line.strip(" ,;\t")
    delimiter = tables.delimiter_of(inner)
    empty = line[: line.index(inner)].replace(" ", "").count(delimiter)
    return [""] * empty + tables.cells_of(inner, delimiter)


def _is_data(cells: list[str]) -> bool:
    """A row with one bad cell is still data, to be refused, and no title to be passed over."""
    numbers = [is_number(cell) for cell in cells if cell]
    return bool(numbers) and (numbers[0] or 2 * sum(numbers) > len(numbers))


def _are_indices(cells: list[str]) -> bool:
    numbers = list(itertools.dropwhile(lambda cell: tables.name_of(cell) in _ROW_LABELS, cells))
    with contextlib.suppress(ValueError):
        return len(numbers) > 1 and list(map(number_of, numbers)) == list(range(len(numbers)))
    return False


def _json_cells(path: Path, text: str) -> list[Cell]:
    try:
        data = parse_json(text)
    except ValueError as error:
        raise BadInput(f"{path}: is not JSON: {error}") from None
    rows: list[Any] = [data.get("logical_count") if isinstance(data, dict) else data]
    while all(isinstance(row, list) and row and isinstance(row[0], list) for row in rows):
        rows = [inner for row in rows for inner in row]
    if not all(isinstance(row, list) for row in rows):
        raise BadInput(f"{path}: expected lists of numbers, by themselves or as logical_count")
    return _by_column([(str(path), row) for row in rows])


def _by_column(rows: list[tuple[str, list[Any]]]) -> list[Cell]:
    for place, values in rows:
        if len(values) != len(rows[0][1]):
            raise BadInput(
                f"{place}: expected rows of one length, with a load for each expert: "
                f"the first has {len(rows[0][1])}, and another {len(values)}"
            )
    return [(place, expert, value) for place, values in rows for expert, value in enumerate(values)]

"""Reads recorded expert loads, and keeps their layers apart."""

import contextlib
import itertools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from stress.errors import BadInput
from stress.scenario import tables
from stress.scenario.model import MAX_LAYERS
from stress.scenario.numerals import decimal_mark, is_number, number_of, unsure_mark
from stress.scenario.torch_dump import is_torch_dump, read_tensor

MAX_TABLE_BYTES = 64 * 2**20
_MAX_EXPERTS = 2**13
_COLUMNS = {
    "expert": (
        "expert",
        "expertid",
        "expertidx",
        "expertindex",
        "logicalexpert",
        "logicalexpertid",
    ),
    "load": ("load", "count", "tokens", "numtokens", "tokencount"),
}
_LAYER = re.compile(r"(moe)?(layer|block|module)s?(id|idx|index|no|num|number|name)?")
_ONE_LAYER = re.compile(r"(l|layer|moelayer)\d{1,9}")
# Rows that differ only in such a column are added up.
_PART = re.compile(r"(step|iter(ation)?|pass|batch|time(stamp)?|(ep|dp)?rank|gpu)(id|idx|index)?")
_EXPERT = re.compile(r"(e|exp|expert)\d{1,9}")
# A spreadsheet's last row, which is no layer.
_TOTAL = re.compile(r"(grand )?total|sum|mean|average")
_INDEX = re.compile(r"|index|unnamed0")


class _Cell(NamedTuple):
    place: str
    layer: str
    expert: int
    value: Any


def read_loads(path: Path, mark: str | None = None) -> list[float] | list[list[float]]:
    """A load for each expert, or such a list for each layer if there are several.

    Steps are added up. A layer that counts nothing is a dense one, and is left out.
    """
    cells = _dump_cells(path) if is_torch_dump(path) else _text_cells(path)
    totals = {name for name in {cell.layer for cell in cells} if _TOTAL.fullmatch(name.lower())}
    cells = [cell for cell in cells if cell.layer not in totals]
    if not cells:
        raise BadInput(f"{path}: holds no load")
    mark = mark or _mark_of(cells)
    experts = 1 + max(cell.expert for cell in cells)
    names = list(dict.fromkeys(cell.layer for cell in cells))
    if len(names) > MAX_LAYERS:
        raise BadInput(
            f"{path}: has {len(names):,} layers, and a model at most {MAX_LAYERS:,}. "
            "If the rows are steps, put a column called step first"
        )
    layers = {name: [0.0] * experts for name in sorted(names, key=_number_in)}
    for place, layer, expert, value in cells:
        layers[layer][expert] += amount(place, value, mark)
    if not (counted := [loads for loads in layers.values() if any(loads)]):
        raise BadInput(f"{path}: every load is 0")
    return counted if len(counted) > 1 else counted[0]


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


def _mark_of(cells: list[_Cell]) -> str | None:
    texts = {value.strip() for *_, value in cells if isinstance(value, str)}
    if shown := decimal_mark(texts):
        return shown
    # Some languages leave 1234 ungrouped, but none that groups leaves 12345.
    never_groups = any(re.fullmatch(r"[1-9]\d{4,}", text) for text in texts)
    # Loads count only against each other, so it is all one if each may be read both ways.
    all_alike = all(unsure_mark(text) == "." for text in texts - {"0"})
    return "." if never_groups or all_alike else None


def _number_in(name: str) -> int:
    """Of `7`, `layer_7` and `model.layers.7.mlp` alike."""
    return int(number[0]) if (number := re.search(r"\d{1,9}", name)) else 0


def _text_cells(path: Path) -> list[_Cell]:
    lines = list(tables.lines_of(path, MAX_TABLE_BYTES))
    if lines and lines[0][1].lstrip().startswith(("[", "{")):
        return _json_cells(path)
    if found := tables.header_of(lines, _COLUMNS):
        return _named_cells(path, found[2])
    for _, line in lines[: tables.HEAD_LINES]:
        header = [tables.name_of(cell) for cell in _cells_of(line)]
        if len(experts := [name for name in header if _EXPERT.fullmatch(name)]) > 1:
            return _wide_cells(path, header, sorted(experts, key=_number_in))
    return _grid_cells(path, lines)


def _dump_cells(path: Path) -> list[_Cell]:
    counts = read_tensor(path, "logical_count")
    if not 1 <= counts.ndim <= 3 or math.prod(counts.shape[-2:]) > MAX_LAYERS * 2**10:
        raise BadInput(f"{path}: expected [steps, layers, experts], got {list(counts.shape)}")
    steps = counts[(None,) * (3 - counts.ndim)]
    rows = steps.sum(axis=0, dtype=float).tolist()
    return _by_column([(str(path), str(layer), row) for layer, row in enumerate(rows)])


def _named_cells(path: Path, header: list[str]) -> list[_Cell]:
    """A row for each expert, or for each expert in each layer."""
    layer_names = tuple(filter(_LAYER.fullmatch, header))
    columns = _COLUMNS | ({"layer": layer_names} if layer_names else {})
    parts = tuple(filter(_PART.fullmatch, header))
    others = tuple(sorted(set(header) - {*parts, *itertools.chain(*columns.values())}))
    cells, seen = [], set()
    for line, found in tables.records(path, columns, optional=parts):
        place, layer = f"{path}:{line}", str(found["layer"][1]) if layer_names else ""
        expert = amount(place, found["expert"][1], ".")
        if expert % 1 or expert >= _MAX_EXPERTS:
            raise BadInput(f"{place}: {expert:g} is not an expert's index")
        row = layer, expert, *(found.get(name) for name in parts)
        if row in seen and (others or not parts):
            raise BadInput(
                f"{place}: expert {expert:g} is given again, and no column says why: "
                "call one layer to keep the rows apart, or step to add them up"
            )
        seen.add(row)
        cells.append(_Cell(place, layer, int(expert), found["load"][1]))
    return cells


def _wide_cells(path: Path, header: list[str], experts: list[str]) -> list[_Cell]:
    """A row for each layer, and columns such as `e0` and `e1` in any order, among others."""
    first = _number_in(experts[0])
    if first > 1 or list(map(_number_in, experts)) != list(range(first, first + len(experts))):
        raise BadInput(f"{path}: expected one column for each expert, with none left out")
    columns: dict[str, tuple[str, ...]] = {f"load in {e}": (e,) for e in experts[:_MAX_EXPERTS]}
    labels = tuple(filter(_is_label, header))
    has_others = bool(set(header) - {*labels, *experts})
    rows, seen = [], set()
    for index, (line, found) in enumerate(tables.records(path, columns, optional=labels)):
        values = {name: found[name][1] for name in labels if name in found}
        layer = _layer_of(values, index)
        if (row := (layer, *values.values())) in seen and has_others:
            raise BadInput(
                f"{path}:{line}: has the {' and '.join(values)} of an earlier row, and no column "
                "says why: call one layer to keep the rows apart, or step to add them up"
            )
        seen.add(row)
        rows.append((f"{path}:{line}", layer, [found[key][1] for key in columns]))
    return _by_column(rows)


def _grid_cells(path: Path, lines: list[tuple[int, str]]) -> list[_Cell]:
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
    for titles in ([*map(tables.name_of, cells)] for cells in above[: tables.HEAD_LINES]):
        if len(layers := list(filter(_ONE_LAYER.fullmatch, titles))) > 1:
            return _tall_cells(path, layers, set(titles))
    if names & set(_COLUMNS["expert"]) and len(header) == len(rows[0][1]):
        raise BadInput(f"{path}: has a column of experts, and none called load, count or tokens")
    labels = list(itertools.takewhile(_is_label, map(tables.name_of, header[:-1])))
    labelled = []
    for index, (place, cells) in enumerate(rows):
        if _ONE_LAYER.fullmatch(tables.name_of(cells[0])) and not header:
            labelled.append((place, cells[0], cells[1:]))
            continue
        count = len(labels) if len(cells) == len(header) else 0
        layer = _layer_of(dict(zip(labels[:count], cells, strict=False)), index)
        # A sheet may leave its first columns empty.
        labelled.append((place, layer, list(itertools.dropwhile(lambda c: not c, cells[count:]))))
    if all(len(cells) == 1 for *_, cells in labelled):
        return [_Cell(at, "", expert, cells[0]) for expert, (at, _, cells) in enumerate(labelled)]
    return _by_column(labelled)


def _tall_cells(path: Path, layers: list[str], header: set[str]) -> list[_Cell]:
    """A row for each expert, and columns such as `layer_0` and `layer_1`."""
    columns: dict[str, tuple[str, ...]] = {name: (name,) for name in layers[: MAX_LAYERS + 1]}
    index = tuple(header & set(_COLUMNS["expert"]))
    cells = []
    for expert, (line, found) in enumerate(tables.records(path, columns, optional=index)):
        place = f"{path}:{line}"
        if any(amount(place, found[name][1], ".") != expert for name in index if name in found):
            raise BadInput(f"{place}: expected expert {expert}: a row for each, in order from 0")
        cells += [_Cell(place, name, expert, found[name][1]) for name in columns]
    return cells


def _is_label(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_LAYER, _PART, _INDEX))


def _layer_of(labels: dict[str, str], index: int) -> str:
    """Each row of a grid is a layer, unless its labels say otherwise."""
    for name, value in labels.items():
        if _LAYER.fullmatch(name):
            return value or str(index)
    return "" if any(map(_PART.fullmatch, labels)) else str(index)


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
    numbers = list(itertools.dropwhile(lambda cell: _is_label(tables.name_of(cell)), cells))
    with contextlib.suppress(ValueError):
        return len(numbers) > 1 and list(map(number_of, numbers)) == list(range(len(numbers)))
    return False


def _json_cells(path: Path) -> list[_Cell]:
    data = tables.json_of(path, MAX_TABLE_BYTES)
    steps: Any = data.get("logical_count") if isinstance(data, dict) else data
    if isinstance(data, dict) and all(map(_names_a_layer, data)) and _are_lists([*data.values()]):
        return _by_column([(str(path), key, row) for key, row in data.items()])
    if isinstance(steps, list):
        for _ in range(3 - _depth(steps)):
            steps = [steps]
    if not _are_lists(steps) or not all(map(_are_lists, steps)):
        raise BadInput(
            f"{path}: expected lists of numbers, by themselves, by layer or as logical_count"
        )
    rows = [(str(path), str(layer), row) for step in steps for layer, row in enumerate(step)]
    return _by_column(rows)


def _names_a_layer(key: str) -> bool:
    return key.isdecimal() or bool(_ONE_LAYER.fullmatch(tables.name_of(key)))


def _depth(value: list[Any]) -> int:
    """Up to 3, which is steps, layers and experts."""
    first = value[0] if value else None
    return 1 if not isinstance(first, list) else 3 if first and isinstance(first[0], list) else 2


def _are_lists(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, list) for item in value)


def _by_column(rows: list[tuple[str, str, list[Any]]]) -> list[_Cell]:
    """Each row has its place, its layer and a value for each expert."""
    for place, _, values in rows:
        if len(values) != len(rows[0][2]):
            raise BadInput(
                f"{place}: expected rows of one length, with a load for each expert: "
                f"the first has {len(rows[0][2])}, and another {len(values)}"
            )
    return [_Cell(at, layer, *one) for at, layer, values in rows for one in enumerate(values)]

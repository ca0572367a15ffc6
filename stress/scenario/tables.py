"""Reads the rows of a user's CSV, JSON or JSON Lines file, however it was saved."""

import csv
import gzip
import io
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stress.errors import BadInput
from stress.fields.strict_json import parse_json

_DELIMITERS = ",;\t|"
_BLANK = f' "\x1a{_DELIMITERS}'
# A spreadsheet's `#DIV/0!` is a bad cell, and no comment.
_COMMENT = re.compile(r"\s*(#(?![A-Z/0]{3,}[!?]|N/A)|//|```)")
MAX_LINE_BYTES = 64 * 2**20
# A header is looked for in this many lines.
HEAD_LINES = 20


def lines_of(
    path: Path, max_bytes: float = math.inf, blank: str = _BLANK
) -> Iterator[tuple[int, str]]:
    """The lines that hold more than the characters of `blank`, each with its number."""
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            # Only numbers and ASCII names are read, so other text may be in any encoding.
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace")
            size, stored = 0, path.stat().st_size
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
                size += len(line)
                if max(size, stored) > max_bytes:
                    raise BadInput(f"{path}: is larger than the limit of {max_bytes} bytes")
                if len(line) > MAX_LINE_BYTES:
                    raise BadInput(f"{path}:{number}: is over the limit of {MAX_LINE_BYTES} bytes")
                line = line.lstrip("\ufeff").rstrip("\n")
                if line.strip(blank) and not _COMMENT.match(line):
                    yield number, line
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def json_of(path: Path, max_bytes: int) -> Any:
    try:
        return parse_json("\n".join(line for _, line in lines_of(path, max_bytes, blank="\x1a")))
    except ValueError as error:
        raise BadInput(f"{path}: is not JSON: {error}") from None


def cells_of(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def delimiter_of(line: str) -> str:
    """A comma can also be a decimal mark, so any other delimiter outranks it."""
    return next((one for one in _DELIMITERS[1:] + "," if one in line), " ")


def name_of(column: str) -> str:
    """`Request tokens`, `request_tokens` and `RequestTokens` are one name."""
    return re.sub(r"[^a-z0-9]", "", column.lower())


def records(
    path: Path, columns: dict[str, tuple[str, ...]], optional: tuple[str, ...] = ()
) -> Iterator[tuple[int, Any]]:
    """For each row, its line and, for each key of `columns`, the name and value that it has.

    The `optional` columns are given in the same way, under their own names, where a row has them.
    """
    lines = lines_of(path)
    head = list(itertools.islice(lines, HEAD_LINES))
    first = head[0][1].strip() if head else ""
    if re.match(r"\[\s*(\{|$)|\{$", first) or (first.startswith("{") and len(head) == 1):
        rows = _document_rows(path, columns)
    elif first.startswith("{"):
        rows = _json_rows(path, itertools.chain(head, lines))
    else:
        rows = _csv_rows(path, head, lines, columns)
    for number, row in rows:
        found = {key: _pick(row, names) for key, names in columns.items()}
        for key, named in found.items():
            if named is None:
                raise BadInput(f"{path}:{number}: has no {key} ({', '.join(columns[key])})")
        yield number, found | {name: (name, row[name]) for name in optional if name in row}


def header_of(
    lines: list[tuple[int, str]], columns: dict[str, tuple[str, ...]]
) -> tuple[int, str, list[str]] | None:
    """The index, delimiter and names of the first line with every column, below any title."""
    head = enumerate(lines[:HEAD_LINES])
    for (index, (_, line)), delimiter in itertools.product(head, _DELIMITERS + " "):
        header = [name_of(cell) for cell in cells_of(line, delimiter)]
        if all(set(names) & set(header) for names in columns.values()):
            return index, delimiter, header
    return None


def _pick(row: dict[str, Any], names: tuple[str, ...]) -> tuple[str, Any] | None:
    return next(((name, row[name]) for name in names if row.get(name) not in (None, "")), None)


def _json_rows(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        try:
            row = parse_json(line)
            named = {name_of(key): value for key, value in row.items()}
        except (ValueError, AttributeError) as error:
            why = f": {error}" if isinstance(error, ValueError) else ""
            raise BadInput(f"{path}:{number}: expected one JSON object on each line{why}") from None
        yield number, named


def _document_rows(path: Path, columns: dict[str, tuple[str, ...]]) -> Iterator[tuple[int, Any]]:
    """A list of objects, or an object with a list for each column. Rows are counted from 1."""
    data = json_of(path, MAX_LINE_BYTES)
    if isinstance(data, dict):
        wanted = set(itertools.chain(*columns.values()))
        lists = {k: v for k, v in data.items() if name_of(k) in wanted and isinstance(v, list)}
        if len(set(map(len, lists.values()))) > 1:
            raise BadInput(f"{path}: the lists {', '.join(lists)} differ in length")
        rows = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        data = rows if lists else [data]
    for number, row in enumerate(data, 1):
        if not isinstance(row, dict):
            raise BadInput(f"{path}: item {number} is not a JSON object")
        yield number, {name_of(key): value for key, value in row.items()}


def _csv_rows(
    path: Path,
    head: list[tuple[int, str]],
    rest: Iterator[tuple[int, str]],
    columns: dict[str, tuple[str, ...]],
) -> Iterator[tuple[int, Any]]:
    if (found := header_of(head, columns)) is None:
        wanted = "; ".join(f"{key} ({', '.join(names)})" for key, names in columns.items())
        raise BadInput(f"{path}: expected JSON Lines, or CSV with a header that names: {wanted}")
    index, delimiter, header = found
    for name in itertools.chain(*columns.values()):
        if header.count(name) > 1:
            raise BadInput(f"{path}:{head[index][0]}: the column {name} is given twice")
    for number, text in itertools.chain(head[index + 1 :], rest):
        cells = cells_of(text, delimiter)
        if any(cells[len(header) :]):
            raise BadInput(f"{path}:{number}: has more cells than the header has names")
        if [name_of(cell) for cell in cells] != header:
            yield number, dict(zip(header, cells, strict=False))

"""The tables that SQL sees: those of the history, with each run's folder, and the verdicts."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from stress.history.parts import PARQUET
from stress.history.reader import SCHEMAS as HISTORY
from stress.query.finding import Found


def _text(name: str, doc: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata={"doc": doc})


_FOLDER = _text("folder", "The run's path under --results. Join on this: run ids may repeat")
_VERDICTS = (
    _text("run_id", "The run or campaign"),
    _text("type", "run, or the kind of campaign, such as soak"),
    _text("verdict", "pass, fail or inconclusive"),
    _text("reason", "Why the verdict is what it is"),
    _text("document", "All of verdict.json, for ->> and the JSON functions"),
)
SCHEMAS: dict[str, pa.Schema] = {
    **{name: schema.append(_FOLDER) for name, schema in HISTORY.items()},
    "verdicts": pa.schema([*_VERDICTS, _FOLDER]),
}
_SQL_TYPES = {"string": "varchar", "int64": "bigint", "bool": "boolean"}


def tables_of(found: Found) -> dict[str, Any]:
    """The tables by name. No row is read until a query scans it."""
    return {**{name: _dataset(found, name) for name in HISTORY}, "verdicts": _verdicts(found)}


def columns() -> Iterator[dict[str, str | None]]:
    """What the schema says of each column."""
    for table, schema in SCHEMAS.items():
        for field in schema:
            yield {
                "table": table,
                "column": field.name,
                "type": _sql_type(field.type),
                "unit": field.metadata.get(b"unit", b"").decode() or None,
                "meaning": field.metadata[b"doc"].decode(),
            }


def _dataset(found: Found, name: str) -> ds.Dataset:
    parts = found.parts[name]
    return ds.FileSystemDataset.from_paths(
        [path for _, path in parts],
        SCHEMAS[name],
        PARQUET,
        found.root.system,
        partitions=[ds.field(_FOLDER.name) == place for place, _ in parts],
    )


def _verdicts(found: Found) -> pa.Table:
    rows = []
    for place, folder in found.folders.items():
        document = {"type": "run", **folder.verdict}
        row = {one.name: _valid(document.get(one.name)) for one in _VERDICTS}
        rows.append({**row, "document": _valid(folder.verdict), "folder": place})
    return pa.Table.from_pylist(rows, SCHEMAS["verdicts"])


def _valid(value: Any) -> str | None:
    """A label or a log line may hold bytes that are not UTF-8, which SQL text cannot."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_map(kind):
        return f"map({_sql_type(kind.key_type)}, {_sql_type(kind.item_type)})"
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    return "timestamptz" if pa.types.is_timestamp(kind) else _SQL_TYPES.get(str(kind), str(kind))

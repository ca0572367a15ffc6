"""Records as Parquet bytes, with a schema that documents itself."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, cast, get_args, get_origin

import pyarrow as pa
import pyarrow.parquet as pq

from stress.history.records import FORMAT, Record

_SCALARS = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    datetime: pa.timestamp("us", tz="UTC"),
}
_UNITS = {"s": "seconds", "bytes": "bytes", "cycles": "GPU cycles"}


def _schema_of(record: type[Record]) -> pa.Schema:
    fields = [
        _field("run_id", str, doc="The run"),
        _field("format", int, doc="The format version"),
        *(_field(one.name, one.type, **one.metadata) for one in dataclasses.fields(record)),
    ]
    return pa.schema(fields, metadata={"epstress.format": str(FORMAT)})


# Typed by hand, since mypy does not take a dataclass's type for hashable.
schema_of = cast("Callable[[type[Record]], pa.Schema]", functools.cache(_schema_of))


def encode(
    record: type[Record],
    run_id: str,
    rows: Sequence[Record],
    blocks: Sequence[Mapping[str, Any]] = (),
) -> bytes:
    """Each of the `blocks` is more rows, as an array for every field of `record`."""
    schema = schema_of(record)
    columns = {}
    for field in list(schema)[2:]:
        values = list(map(operator.attrgetter(field.name), rows))
        arrays = [_array(values, field.type), *(block[field.name] for block in blocks)]
        columns[field.name] = pa.chunked_array(arrays, field.type)
    count = len(columns[field.name])
    columns |= {"run_id": pa.repeat(run_id, count), "format": pa.repeat(FORMAT, count)}
    sink = pa.BufferOutputStream()
    # Parts are small and many, so statistics and dictionaries would be most of their size.
    pq.write_table(
        pa.table(columns, schema=schema),
        sink,
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return bytes(sink.getvalue())


def _field(name: str, annotation: Any, doc: str, unit: str | None = None) -> pa.Field:
    unit = unit or _UNITS.get(name.rpartition("_")[2])
    metadata = {"doc": doc, "unit": unit} if unit else {"doc": doc}
    return pa.field(name, _arrow_type(annotation), metadata=metadata)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except (UnicodeError, pa.ArrowException):
        return pa.array([_plain(value, kind) for value in values], kind)


def _plain(value: Any, kind: pa.DataType) -> Any:
    """Whatever stands in a place for text is stored as text."""
    if value is None:
        return None
    if pa.types.is_string(kind):
        # Text from the environment or a file name may hold bytes that are not UTF-8.
        return str(value).encode(errors="replace").decode()
    if pa.types.is_map(kind):
        return [
            (_plain(str(key), kind.key_type), _plain(item, kind.item_type))
            for key, item in value.items()
        ]
    return [_plain(item, kind.value_type) for item in value] if pa.types.is_list(kind) else value


def _arrow_type(annotation: Any) -> pa.DataType:
    arguments = get_args(annotation)
    if get_origin(annotation) is list:
        return pa.list_(_arrow_type(arguments[0]))
    if get_origin(annotation) is dict:
        return pa.map_(_arrow_type(arguments[0]), _arrow_type(arguments[1]))
    return _arrow_type(arguments[0]) if arguments else _SCALARS[annotation]

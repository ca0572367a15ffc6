"""Arrow's values as JSON has them."""

from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

_DAYS_IN_A_MONTH = 30


def plain_values(column: pa.Array) -> list[Any]:
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
        # Python's times end at microseconds.
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    kind, values = column.type, column.to_pylist()
    simple = (pa.types.is_integer, pa.types.is_floating, pa.types.is_string, pa.types.is_boolean)
    return values if any(test(kind) for test in simple) else [_plain(one, kind) for one in values]


def _plain(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if pa.types.is_map(kind):
        return {
            str(_plain(key, kind.key_type)): _plain(item, kind.item_type) for key, item in value
        }
    if pa.types.is_struct(kind):
        return {field.name: _plain(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, Decimal):
        # The sum of whole numbers is one of these.
        return int(value) if value == int(value) else float(value)
    if isinstance(value, pa.MonthDayNano):
        days = value.months * _DAYS_IN_A_MONTH + value.days
        return timedelta(days).total_seconds() + value.nanoseconds / 1e9
    if isinstance(value, bytes):
        return value.hex()
    return value.isoformat() if isinstance(value, date | time) else str(value)

"""Numbers in the cells of a table, with either decimal mark, and with thousands grouped or not."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from stress.fields.units import AnyCase, parse_count

DecimalMark = Annotated[Literal["point", "comma"], AnyCase]
MARKS = {"point": ".", "comma": ","}

# These alone can be read in two ways.
_UNSURE = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"([1-9]\d{0,2}(?P<group>[.,\s'])\d{3}(?:(?P=group)\d{3})*)([.,]\d+)?")
_FRACTION = re.compile(r"\d*([.,])\d+(e[-+]?\d+)?", re.IGNORECASE)
_OTHER = {".": ",", ",": "."}


def unsure_mark(value: Any) -> str | None:
    """The mark in `1.234` or `1,234`, which may stand for decimals or for thousands."""
    match = _UNSURE.fullmatch(value.strip()) if isinstance(value, str) else None
    return match[1] if match else None


def decimal_mark(values: Iterable[Any]) -> str | None:
    """The decimal mark of a file with these cells, if they show it and agree."""
    texts = {one.strip() for one in values if isinstance(one, str) and not unsure_mark(one)}
    shown = set(filter(None, map(_mark_shown, texts)))
    return shown.pop() if len(shown) == 1 else None


def number_of(value: Any, mark: str | None = None) -> float:
    """Raises `ValueError` unless it is a number from 0 to 2**63.

    With no decimal `mark`, `1.234` is a fraction and `1,234` is not.
    """
    text = str(value).strip()
    is_decimal = unsure_mark(text) == (mark or ".") or not isinstance(value, str)
    if (
        not is_decimal
        and (grouped := _GROUPED.fullmatch(text))
        and grouped[2] not in (grouped[3] or "")
    ):
        text = re.sub(r"\D", "", grouped[1]) + (grouped[3] or "")
    number = parse_count(text) if text.endswith(("k", "K", "M")) else float(text.replace(",", "."))
    if not 0 <= number < 2**63:
        raise ValueError(text)
    return float(number)


def is_number(value: Any) -> bool:
    try:
        number_of(value)
    except ValueError:
        return False
    return True


def _mark_shown(text: str) -> str | None:
    if fraction := _FRACTION.fullmatch(text):
        return fraction[1]
    if grouped := _GROUPED.fullmatch(text):
        return grouped[3][0] if grouped[3] else _OTHER.get(grouped[2])
    return None

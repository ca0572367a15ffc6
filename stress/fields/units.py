"""Numbers as people write them: `500ms`, `2 min`, `130k`, `1e5`, `2GiB`."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

_QUANTITY = re.compile(r"\s*([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*([a-zµ%]*)\s*")
_SECONDS = {
    **dict.fromkeys(("us", "µs"), 1e-6),
    "ms": 1e-3,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_COUNTS = {"": 1.0, "k": 1e3, "m": 1e6}
_BYTES = {"": 1.0, "b": 1.0, "kb": 1e3, "mb": 1e6, "gb": 1e9}
_BYTES |= {"kib": 2.0**10, "mib": 2.0**20, "gib": 2.0**30}
_FRACTIONS = {"": 1.0, "%": 0.01}
MAX_SECONDS = 365 * 86400.0
MAX_LENGTH = 2**24


class Section(BaseModel):
    """A part of a scenario: immutable, and with no keys but its own."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class MaybeThousands(float):
    """Written like `10.000`, which as a count is ten thousand to half the world."""


def quantity(value: Any, units: dict[str, float], wanted: str) -> float:
    """The number in `value` times its unit. `wanted` completes the error's "expected ..."."""
    match = None
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        match = _QUANTITY.fullmatch(str(value).lower())
    if match is not None and match[2] in units:
        number = float(match[1].replace("_", "")) * units[match[2]]
        if math.isfinite(number):
            return number
    raise ValueError(f"expected {wanted}, got {value!r:.60}")


def parse_seconds(value: Any) -> float:
    return quantity(value, _SECONDS, "a time such as 500ms, 3s or 10m")


def format_seconds(seconds: float) -> str:
    return f"{seconds:.12g}s"


def parse_seconds_or_auto(value: Any) -> float | str:
    if fold_case(value) == "auto":
        return "auto"
    seconds = quantity(value, _SECONDS, "a time such as 500ms, 3s or 10m, or auto")
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"must be greater than 0 and at most a year, got {value!r:.60}")
    return seconds


def _whole(value: Any, units: dict[str, float], wanted: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, MaybeThousands):
        raise ValueError(f"'{value:.3f}' is ambiguous: write {value:.0f} or {value:.0f}000")
    number = quantity(value, units, wanted)
    if abs(number - round(number)) > 1e-6:
        raise ValueError(f"expected {wanted}, got {value!r:.60}")
    return round(number)


def parse_count(value: Any) -> int:
    return _whole(value, _COUNTS, "a whole number")


def parse_bytes(value: Any) -> int:
    return _whole(value, _BYTES, "a size such as 1000000, 512MiB or 2GB")


def parse_fraction(value: Any) -> float:
    return quantity(value, _FRACTIONS, "a fraction such as 0.25 or 25%")


def fold_case(value: Any) -> Any:
    """Names of kinds are accepted in any letter case."""
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(fold_case)
Whole = Annotated[int, BeforeValidator(parse_count)]
Index = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(parse_count)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(parse_count)]
# Of a request's prompt or output, in tokens.
Length = Annotated[Count, Field(le=MAX_LENGTH)]
Bytes = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(parse_bytes)]
Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(parse_fraction)]
SecondsOrZero = Annotated[
    float,
    Field(ge=0, le=MAX_SECONDS),
    BeforeValidator(parse_seconds),
    PlainSerializer(format_seconds, when_used="json"),
]
Seconds = Annotated[
    float,
    Field(gt=0, le=MAX_SECONDS),
    BeforeValidator(parse_seconds),
    PlainSerializer(format_seconds, when_used="json"),
]
SecondsOrAuto = Annotated[
    Seconds | Literal["auto"],
    BeforeValidator(parse_seconds_or_auto),
    PlainSerializer(lambda it: it if it == "auto" else format_seconds(it), when_used="json"),
]

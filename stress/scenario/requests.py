"""`workload.requests`: when requests arrive, and how long their prompts and outputs are."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from stress.fields.problems import ByKind, FieldError
from stress.fields.units import MAX_LENGTH, AnyCase, Count, Length, Seconds, Section
from stress.scenario.numerals import DecimalMark


class Fixed(Section):
    kind: Literal["fixed"] = "fixed"
    tokens: Length


class _Bounded(Section):
    min: Length = 1
    max: Length = 131_072

    @model_validator(mode="after")
    def _is_not_empty(self) -> "_Bounded":
        if self.max < self.min:
            raise FieldError(("max",), f"must not be below min, {self.min}")
        return self


class UniformLengths(_Bounded):
    kind: Literal["uniform"]


class Lognormal(_Bounded):
    """Half are shorter than `median`. `sigma` is that of the logarithm."""

    kind: Literal["lognormal"]
    median: Length
    sigma: float = Field(default=1.0, ge=0, le=10)


class Ladder(_Bounded):
    """In turn, the lengths at and on both sides of each power of two and each int32 limit."""

    kind: Literal["ladder"]


def _from_number(value: Any) -> Any:
    is_a_name = isinstance(value, str) and value.strip().isalpha()
    return value if is_a_name or isinstance(value, dict) else {"kind": "fixed", "tokens": value}


Lengths = Annotated[
    Fixed | UniformLengths | Lognormal | Ladder,
    Field(discriminator="kind"),
    ByKind,
    BeforeValidator(_from_number),
]


class Burst(Section):
    """`size` requests at once at step 0, and again after each `every` steps."""

    size: Annotated[Count, Field(le=2**16)]
    every: Count | None = None


class Trace(Section):
    """A trace file as it is kept in a resolved scenario, since nodes have no copy of the file."""

    source: str = "inline"
    # Words of the form milliseconds,prompt,output.
    rows: str

    def requests(self) -> list[tuple[int, int, int]]:
        fields = (word.split(",") for word in self.rows.split())
        return sorted(((int(t), int(p), int(o)) for t, p, o in fields), key=lambda row: row[0])

    @model_validator(mode="after")
    def _can_be_read(self) -> "Trace":
        try:
            rows = self.requests()
        except ValueError:
            rows = []
        if not rows or not all(
            0 <= time_ms < 2**53 and min(lengths) >= 1 and max(lengths) <= MAX_LENGTH
            for time_ms, *lengths in rows
        ):
            raise FieldError(("rows",), "expected words of the form milliseconds,prompt,output")
        return self


class Requests(Section):
    # The mean of a Poisson process, in requests for each step of the whole job. By default 1,
    # and 0 beside `burst` or `trace`.
    rate: Annotated[float, Field(ge=0, le=4096)] | None = None
    burst: Burst | None = None
    # No more than this many arrive.
    count: Count | None = None
    prompt: Lengths = Fixed(tokens=1024)
    output: Lengths = Fixed(tokens=128)
    trace: Trace | None = None
    # Of the trace's file, where its own numbers do not show it.
    decimal_mark: DecimalMark | None = None
    # Of the trace's times, where its format does not fix it.
    time_unit: Annotated[Literal["s", "ms", "us", "ns"], AnyCase] | None = None
    # How much of a trace's time passes in one step.
    step_time: Annotated[Seconds, Field(ge=1e-6)] = 0.05

    @property
    def poisson_rate(self) -> float:
        return float(not (self.burst or self.trace)) if self.rate is None else self.rate

    @model_validator(mode="after")
    def _arrives_in_time(self) -> "Requests":
        if self.rate and self.rate < 1e-9:
            raise FieldError(("rate",), "must be 0, or at least 1e-9")
        return self

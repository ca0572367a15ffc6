"""A campaign: a base scenario, and under `soak` the ranges and weights of its trials."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from stress.fields.problems import FieldError
from stress.fields.units import (
    Bytes,
    Count,
    Seconds,
    Section,
    parse_bytes,
    parse_count,
    parse_fraction,
    parse_seconds,
)
from stress.scenario.expect import Expect
from stress.scenario.schema import Scenario

NO_FAULT = "none"
Weight = Annotated[float, Field(ge=0, le=1e6)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(parse_fraction)]
BatchPattern = Literal[
    "full",
    "below_full",
    "power_of_two",
    "single",
    "empty",
    "one_full",
    "one_empty",
    "lone",
    "ragged",
]


def _bound(value: Any) -> int | float:
    """A count stays whole. A fraction, or a time in seconds, makes the range continuous."""
    if isinstance(value, float):
        return value
    if re.fullmatch(r"[\d.]+\s*m", str(value).strip()):
        raise ValueError(f"{value} could be minutes or millions: write min, or M")
    for parser in (parse_count, parse_bytes, parse_fraction):
        try:
            return parser(value)
        except ValueError:
            continue
    try:
        return parse_seconds(value)
    except ValueError:
        raise ValueError(f"expected a number, a size or a time, got {value!r:.60}") from None


Bound = Annotated[int | float, Field(ge=0, le=2**62), BeforeValidator(_bound)]


class Axis(Section):
    """What one key may be: one of `values`, or anything from `min` to `max`."""

    values: Annotated[list[Any], Field(min_length=1, max_length=256)] | None = None
    weights: list[Weight] | None = None
    min: Bound | None = None
    max: Bound | None = None
    multiple_of: Count = 1

    @property
    def is_whole(self) -> bool:
        return isinstance(self.min, int) and isinstance(self.max, int)

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        if not isinstance(value, list | dict):
            raise FieldError((), "expected a list of values, or a range such as {min: 1, max: 8}")
        return {"values": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> "Axis":
        if self.values is not None:
            if (self.min, self.max, self.multiple_of) != (None, None, 1):
                raise FieldError((), "give values or a range, not both")
            if self.weights is not None and len(self.weights) != len(self.values):
                raise FieldError(("weights",), f"needs one for each of {len(self.values)} values")
            if self.weights is not None and not any(self.weights):
                raise FieldError(("weights",), "every weight is 0")
        elif self.min is None or self.max is None or self.weights is not None:
            raise FieldError((), "give values, with any weights, or else min and max")
        elif self.max < self.min:
            raise FieldError(("max",), f"must not be below min, {self.min}")
        elif self.multiple_of > 1 and not self.is_whole:
            raise FieldError(("multiple_of",), "needs a range of whole numbers")
        elif self.is_whole and self.min + -self.min % self.multiple_of > self.max:
            raise FieldError(("multiple_of",), "the range holds no multiple of it")
        return self


Axes = Annotated[dict[str, Axis], Field(max_length=64)]


class Case(Section):
    """Keys that go together, such as a back end and its options."""

    weight: Weight = 1
    set: dict[str, Any] = {}
    vary: Axes = {}


class FaultDraw(Section):
    """A fault with any of its own keys. Its place is drawn, as far as it is left out."""

    model_config = ConfigDict(extra="allow")
    weight: Weight = 1
    # By default, its name in `faults`.
    kind: str | None = None
    # By default, what follows from the fault.
    expect: Expect | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_weight(cls, value: Any) -> Any:
        return value if isinstance(value, (dict, cls)) else {"weight": value}


class MinimumCoverage(Section):
    """A soak that has no finding and misses one of these is inconclusive."""

    trials: Count = 1
    # The share of all values that must each have had `each` trials.
    values: Share = 1.0
    each: Count = 1
    pairs: Share = 0.0
    # The most, as a share of the trials.
    inconclusive: Share = 0.0


class DriftLimits(Section):
    """The growth that is a finding."""

    gpu_memory: Bytes = 2**28
    host_memory: Bytes = 2**28
    file_descriptors: Count = 32
    latency: Annotated[float, Field(gt=0), BeforeValidator(parse_fraction)] = 0.5


class Soak(Section):
    # Unless `--duration` is given.
    duration: Seconds | None = None
    # By the scenario's dotted keys.
    vary: Axes = {}
    cases: Annotated[dict[str, Case], Field(max_length=64)] = {}
    # How many tokens each rank has, against the capacity.
    batches: dict[BatchPattern, Weight] = {}
    faults: Annotated[dict[str, FaultDraw], Field(max_length=256)] = {}
    # Values that are not drawn, as the coverage table names them.
    skip: dict[str, list[str]] = {}
    # The share of the soak's time that goes to one long run of the base scenario, at the end.
    long_life: Share = 0.0
    # `deadlines.step` of a trial whose fault is meant to stall it.
    stall_deadline: Seconds | None = None
    # The time that a lethal fault has, beyond its deadline, to be noticed; and again to be cleared.
    grace: Seconds = 10.0
    coverage: MinimumCoverage = MinimumCoverage()
    drift: DriftLimits = DriftLimits()

    @model_validator(mode="after")
    def _can_be_drawn(self) -> "Soak":
        weights = {
            "cases": [case.weight for case in self.cases.values()],
            "batches": list(self.batches.values()),
            "faults": [fault.weight for fault in self.faults.values()],
        }
        for key, given in weights.items():
            if given and not any(given):
                raise FieldError((key,), "every weight is 0")
        return self


class Campaign(Scenario):
    """Any scenario with no fault is a campaign too, whose trials differ in their seeds."""

    soak: Soak = Soak()

    @model_validator(mode="before")
    @classmethod
    def _leaves_faults_to_the_draw(cls, value: Any) -> Any:
        advice = {
            "faults": "a soak draws its faults: put them under soak.faults",
            "expect": "what a trial expects follows from its fault: leave expect out",
        }
        for key in advice if isinstance(value, dict) else ():
            if value.get(key):
                raise FieldError((key,), advice[key])
        return value

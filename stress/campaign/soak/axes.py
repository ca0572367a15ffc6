"""What a soak draws from and counts coverage by: each axis as a few named choices."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from stress.errors import suggest
from stress.fields.problems import FieldError, Path
from stress.scenario.campaign import Axis, Soak
from stress.scenario.campaign_loading import overlaps

CASE, BATCHES, FAULT = "case", "batches", "fault"
POWER, BESIDE, BETWEEN = "power of two", "beside a power of two", "between"
# For each axis of a trial, the name of its choice.
Cell = dict[str, str]
_NOT_DRAWN = ("name", "seed", "faults", "expect", "soak")


@dataclass(frozen=True)
class Choice:
    weight: float
    make: Callable[[Random], Any]


@dataclass(frozen=True)
class Dimension:
    name: str
    # Where the campaign has it.
    path: Path
    choices: dict[str, Choice]
    # The scenario's key, if it is one.
    key: str | None = None
    # The cases in whose trials it is drawn. None stands for a campaign with no cases.
    cases: frozenset[str | None] = frozenset()
    skipped: tuple[str, ...] = ()


def dimensions(soak: Soak) -> list[Dimension]:
    """Raises `FieldError`."""
    found = []
    for dimension in _dimensions(soak):
        skip = soak.skip.get(dimension.name, ())
        for name in (name for name in skip if dimension.choices and name not in dimension.choices):
            hint = suggest(name, dimension.choices)
            raise FieldError(("soak", "skip", dimension.name), f"it has no '{name:.60}'. {hint}")
        weighty = {name: choice for name, choice in dimension.choices.items() if choice.weight}
        kept = {name: choice for name, choice in weighty.items() if name not in skip}
        skipped = tuple(name for name in weighty if name in skip)
        if weighty and dimension.cases:
            found.append(replace(dimension, choices=kept, skipped=skipped))
    return found


def idle_skips(soak: Soak) -> Iterator[str]:
    """A warning for each key of `skip` that is no axis, even of a case that is not drawn."""
    own = (f"{name}: {key}" for name, case in soak.cases.items() for key in case.vary)
    axes = {CASE, BATCHES, FAULT, *soak.vary, *own}
    for name in (name for name in soak.skip if name not in axes):
        yield f"soak.skip: '{name:.60}' is no axis, so it skips nothing. {suggest(name, axes)}"


def _dimensions(soak: Soak) -> Iterator[Dimension]:
    live = {n: c for n, c in soak.cases.items() if c.weight and n not in soak.skip.get(CASE, ())}
    every: frozenset[str | None] = frozenset(live or [None])
    yield _named(CASE, "cases", {name: case.weight for name, case in soak.cases.items()}, every)
    for key, axis in soak.vary.items():
        own = {n for n, c in live.items() if any(overlaps(key, k) for k in (*c.set, *c.vary))}
        path: Path = ("soak", "vary", key)
        yield Dimension(key, path, _choices(axis, key, path), key, every - own)
    for name, case in live.items():
        for key in case.set:
            _check_key(key, ("soak", "cases", name, "set", key))
        for key, axis in case.vary.items():
            path = ("soak", "cases", name, "vary", key)
            yield Dimension(
                f"{name}: {key}", path, _choices(axis, key, path), key, frozenset([name])
            )
    yield _named(BATCHES, "batches", {str(n): w for n, w in soak.batches.items()}, every)
    yield _named(FAULT, "faults", {n: fault.weight for n, fault in soak.faults.items()}, every)


def _named(
    name: str, section: str, weights: Mapping[str, float], cases: frozenset[str | None]
) -> Dimension:
    choices = {word: Choice(weight, _always(word)) for word, weight in weights.items()}
    return Dimension(name, ("soak", section), choices, cases=cases)


def _check_key(key: str, path: Path) -> None:
    if key.partition(".")[0] in _NOT_DRAWN:
        raise FieldError(path, "is the soak's own to set in each trial")
    if not re.fullmatch(r"[^.=\s]+(\.[^.=\s]+)*", key):
        raise FieldError(path, "expected a scenario's key, such as workload.steps")


def _choices(axis: Axis, key: str, path: Path) -> dict[str, Choice]:
    _check_key(key, path)
    if axis.values is None:
        return boundaries(axis)
    choices = {}
    for index, value in enumerate(axis.values):
        if (label := _label(value)) in choices:
            raise FieldError((*path, index), f"{label:.60} is there twice")
        choices[label] = Choice(axis.weights[index] if axis.weights else 1, _always(value))
    return choices


def _label(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace('"', "")


def _always(value: Any) -> Callable[[Random], Any]:
    return lambda _: value


def boundaries(axis: Axis) -> dict[str, Choice]:
    """A range's two ends, its powers of two, their neighbours and the rest, all equally likely."""
    assert axis.min is not None and axis.max is not None
    if not axis.is_whole:
        least, most = axis.min, axis.max
        reals = {f"{end:g}": Choice(1, _always(end)) for end in (least, most)}
        inside = Choice(1, lambda random: round(random.uniform(least, most), 6))
        return reals | ({BETWEEN: inside} if most > least else {})
    step = axis.multiple_of
    low, high = int(axis.min + -axis.min % step), int(axis.max - axis.max % step)
    inner, twos = range(low + step, high, step), [2**n for n in range(63)]
    powers = [n for n in twos if n in inner]
    beside = sorted({m for n in twos for m in (n - step, n + step) if m in inner} - {*powers})
    choices = {str(end): Choice(1, _always(end)) for end in (low, high)}
    for name, numbers in ((POWER, powers), (BESIDE, beside)):
        if numbers:
            choices[name] = Choice(1, _one_of(numbers))
    if len(inner) > len(powers) + len(beside):
        choices[BETWEEN] = Choice(1, lambda random: _between(inner, {*powers, *beside}, random))
    return choices


def _one_of(numbers: list[int]) -> Callable[[Random], int]:
    return lambda random: random.choice(numbers)


def _between(numbers: range, edges: set[int], random: Random) -> int:
    """Evenly over the orders of magnitude, or nearly every draw would be a large one."""
    while True:
        index = int(math.exp(random.uniform(0, math.log(len(numbers) + 1)))) - 1
        if (number := numbers[min(index, len(numbers) - 1)]) not in edges:
            return number


def from_range(axis: Axis, random: Random) -> Any:
    return random.choice(list(boundaries(axis).values())).make(random)


def batch_sizes(pattern: str, ranks: int, capacity: int, random: Random) -> list[int]:
    """Only the patterns that say so reach 0 or the capacity, so that a finding points at one."""
    inside = Axis(min=1, max=max(1, capacity - 1))
    if pattern == "ragged":
        return [from_range(Axis(min=0, max=capacity), random) for _ in range(ranks)]
    if pattern in ("one_full", "one_empty", "lone"):
        sizes = [0 if pattern == "lone" else from_range(inside, random) for _ in range(ranks)]
        odd_one = {"one_full": capacity, "one_empty": 0, "lone": from_range(inside, random)}
        sizes[from_range(Axis(min=0, max=ranks - 1), random)] = odd_one[pattern]
        return sizes
    power = 2 ** random.randrange(max(1, (capacity - 1).bit_length()))
    alike = {"full": capacity, "below_full": capacity - 1, "power_of_two": power, "single": 1}
    return [{**alike, "empty": 0}[pattern]] * ranks

"""`--vary a.b=x,y`: the arms of a sweep, each a scenario."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stress.campaign.settings import frozen, public
from stress.errors import BadInput
from stress.scenario.document import printable
from stress.scenario.loading import load_scenario
from stress.scenario.schema import Scenario

MAX_ARMS = 256
_QUOTES = "'\""


@dataclass(frozen=True)
class Arm:
    # The value of each varied key as it was typed, unless it is a secret.
    settings: dict[str, str]
    scenario: Scenario

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items())


def arms_of(source: str, overrides: Sequence[str], varied: Sequence[str]) -> list[Arm]:
    """Every combination. All are loaded now, so that a bad value costs no cluster time."""
    factors: dict[str, list[str]] = {}
    for text in varied:
        key, values = _factor(text)
        if factors.setdefault(key, values) is not values:
            raise BadInput(f"--vary {printable(key)}: is given twice. List its values in one")
    if (count := math.prod(map(len, factors.values()))) > MAX_ARMS:
        raise BadInput(f"--vary makes {count:,} arms, and the limit is {MAX_ARMS}")
    arms: dict[str, Arm] = {}
    for choice in itertools.product(*(enumerate(values) for values in factors.values())):
        chosen = dict(zip(factors, choice, strict=True))
        changes = [f"{key}={value}" for key, (_, value) in chosen.items()]
        arm = Arm(
            {key: _shown(key, *numbered) for key, numbered in chosen.items()},
            _load(source, overrides, changes),
        )
        twin = arms.setdefault(frozen(arm.scenario.as_data()), arm)
        if twin is not arm:
            raise BadInput(printable(f"--vary: {twin} and {arm} are the same scenario"))
    return list(arms.values())


def _load(source: str, overrides: Sequence[str], changes: list[str]) -> Scenario:
    try:
        return load_scenario(source, [*overrides, *changes])
    except BadInput as error:
        message = str(error)
        for change in changes:
            named = printable(change)[:80]
            message = message.replace(f"--set {named}", f"--vary {named}")
        raise BadInput(message) from None


def _shown(key: str, number: int, value: str) -> str:
    shown: str = public(key, value)
    return value if shown == value else f"{shown} {number + 1}"


def _factor(text: str) -> tuple[str, list[str]]:
    key, _, listed = (part.strip() for part in text.partition("="))
    source = f"--vary {printable(key)[:80]}"
    values = [value.strip() for value in _split(listed, source)]
    if not key or len(values) < 2:
        raise BadInput(f"{source}: expected KEY=A,B with two values or more, as in seed=1,2")
    if not all(values):
        raise BadInput(f"{source}: a value is empty. Write null to leave the key out")
    if key.startswith("env."):
        # `--set` takes a variable's value as it is typed, quotes and all.
        values = [v[1:-1] if v[0] in _QUOTES and v[0] == v[-1] else v for v in values]
    return key, values


def _split(text: str, source: str) -> Iterator[str]:
    """At the commas that are in no brackets or quotes."""
    start, depth, quote = 0, 0, None
    for index, char in enumerate(text):
        if quote is not None:
            quote = None if char == quote else quote
        elif char in _QUOTES:
            quote = char
        elif char == "," and not depth:
            yield text[start:index]
            start = index + 1
        else:
            depth += (char in "[{") - (char in "]}")
    if depth or quote:
        raise BadInput(f"{source}: a bracket or a quote is not closed")
    yield text[start:]

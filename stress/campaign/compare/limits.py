"""Absolute floors and ceilings, which catch what creeps by a few percent in each release."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from stress.analysis.trials import RATES, TIMES
from stress.campaign.compare.sides import REMARKS, ComparedRun
from stress.campaign.settings import frozen, is_under
from stress.errors import BadInput, suggest
from stress.history.results.compare import LimitCheck

_METRICS = {"floor": RATES, "ceiling": TIMES}


@dataclass(frozen=True)
class Limit:
    # `floor` or `ceiling`.
    kind: str
    metric: str
    value: float

    @classmethod
    def parse(cls, kind: str, text: str) -> "Limit":
        metric, _, number = (part.strip() for part in text.partition("="))
        source = f"--{kind} {text!r:.60}"
        if metric not in _METRICS[kind]:
            others = [other for other, metrics in _METRICS.items() if metric in metrics]
            hint = f"Use --{others[0]}." if others else suggest(metric, _METRICS[kind])
            raise BadInput(f"{source}: no such figure has a {kind}. {hint}")
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise BadInput(f"{source}: expected a number above 0, as in {metric}=40")
        return cls(kind, metric, value)


def check_limits(limits: Sequence[Limit], runs: Sequence[ComparedRun]) -> list[LimitCheck]:
    """Each must hold for the mean of every scenario. `met` is None if nothing was measured."""
    scenarios: dict[str, list[ComparedRun]] = {}
    for run in runs if limits else ():
        kept = {k: v for k, v in run.settings.items() if not is_under(k, (*REMARKS, "seed"))}
        scenarios.setdefault(frozen(kept), []).append(run)
    # Where some scenarios have faults, those are slow on purpose.
    unharmed = [group for group in scenarios.values() if not group[0].settings["faults"]]
    return [_check(limit, unharmed or list(scenarios.values())) for limit in limits]


def _check(limit: Limit, scenarios: Sequence[Sequence[ComparedRun]]) -> LimitCheck:
    means = [
        (statistics.geometric_mean(values), group[0].trial.path)
        for group in scenarios
        if (values := [r.trial.speed[limit.metric] for r in group if limit.metric in r.trial.speed])
    ]
    check = partial(LimitCheck, kind=limit.kind, metric=limit.metric, limit=limit.value)
    if not means:
        said = f"{limit.metric} has a {limit.kind}, and no clean run of NEW measured it"
        return check(value=None, met=None, path=None, said=said)
    worst, path = min(means) if limit.kind == "floor" else max(means)
    met = worst >= limit.value if limit.kind == "floor" else worst <= limit.value
    how = "within" if met else "below" if limit.kind == "floor" else "above"
    said = f"{limit.metric} is {worst:,.4g}, {how} its {limit.kind} of {limit.value:,g}"
    return check(value=worst, met=met, path=path, said=said)

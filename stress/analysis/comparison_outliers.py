"""The scenarios that slowed far more than the rest, among those with too few runs to be judged.

One run has no noise of its own to go by, so the other scenarios' ratios stand in for it.
"""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from stress.analysis.comparison_speed import MIN_RUNS, Pairing
from stress.analysis.statistics import t_quantile
from stress.analysis.trials import TIMES
from stress.history.results.compare import SlowScenario

# One scenario counts from this many times the threshold.
_THRESHOLD_FACTOR = 2
# However noisy the others are, a scenario that takes this many times as long as they do counts.
_ALWAYS_RATIO = 3.0
# A run of this many dispatches is taken to have twice the variance of a long one.
_SHORT_RUN = 4
# The median deviation of normal values, in standard deviations.
_MEDIAN_DEVIATION = 0.6745


def slow_scenarios(
    pairings: Sequence[Pairing], threshold: float, confidence: float
) -> list[SlowScenario]:
    """One entry for each such scenario, with the time that slowed most. The worst comes first."""
    tail = (1 - confidence) / max(1, len(pairings) * len(TIMES))
    found = (one for metric in TIMES for one in _outliers(pairings, metric, threshold, tail))
    worst: dict[str, SlowScenario] = {}
    for one in sorted(found, key=lambda one: -one.change):
        worst.setdefault(one.path, one)
    return list(worst.values())


def _outliers(
    pairings: Sequence[Pairing], metric: str, threshold: float, tail: float
) -> Iterator[SlowScenario]:
    timed = [
        (pairing.name, base, new)
        for pairing in pairings
        if (base := [trial for trial in pairing.base if metric in trial.speed])
        if (new := [trial for trial in pairing.new if metric in trial.speed])
    ]
    means = [
        [statistics.geometric_mean(trial.speed[metric] for trial in side) for side in sides]
        for _, *sides in timed
    ]
    logs = np.log([new / base for base, new in means])
    scales = np.sqrt([1 + _SHORT_RUN / max(1, new[0].dispatches) for _, _, new in timed])
    usual = margin = 0.0
    if len(timed) >= MIN_RUNS:
        usual = float(np.median(logs))
        noise = float(np.median(abs(logs - usual) / scales)) / _MEDIAN_DEVIATION
        # A median deviation says about as much as the standard deviation of half as many values.
        margin = t_quantile(tail, len(timed) / 2) * noise
    for (name, base, new), (before, after), scale in zip(timed, means, scales, strict=True):
        ratio, is_judged_alone = after / before, min(len(base), len(new)) >= MIN_RUNS
        stands_out = math.log(ratio) - usual > scale * min(margin, math.log(_ALWAYS_RATIO))
        if stands_out and ratio > 1 + _THRESHOLD_FACTOR * threshold and not is_judged_alone:
            yield SlowScenario(
                scenario=name,
                metric=metric,
                base=before,
                new=after,
                change=ratio - 1,
                path=new[0].path,
            )

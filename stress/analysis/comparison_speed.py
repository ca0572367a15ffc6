"""Whether a new build is slower than its base, from the clean runs of the same scenarios."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from stress.analysis.statistics import Estimate
from stress.analysis.trials import HOST_TAIL, TAILS, TIMES, Trial
from stress.history.results.compare import BothCounts, BothMeans, JudgedTime, ScenarioChange

MIN_RUNS = 5
# A pass must rule out a slowdown of this many times the threshold, with this chance of error.
UNSEEN_FACTOR, _UNSEEN_TAIL = 3, 0.05
# A 99th percentile is far noisier than a median, so it may grow by this many times the threshold.
TAIL_FACTOR = 3
# A busy host holds up a call, which waits for its peers, this many times as much as the experts.
_HOST_DELAY_FACTOR = 4
# The builds took turns if this share of the runs have a partner from the other side.
_SHARE_IN_TWOS = 0.9


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """The runs of one scenario on both sides."""

    name: str
    backend: str
    has_faults: bool
    # Its settings, each as `key = value`.
    traits: Sequence[str] = ()
    base: Sequence[Trial]
    new: Sequence[Trial]


@dataclass(frozen=True)
class _Sample:
    """One metric, over the runs of one scenario or of a pool of scenarios."""

    name: str
    metric: str
    pairings: Sequence[Pairing]

    def values(self, key: str) -> list[tuple[list[float], list[float]]]:
        sides = ((_values(one.base, key), _values(one.new, key)) for one in self.pairings)
        return [(base, new) for base, new in sides if base and new]

    def turns(self) -> list[float]:
        """If the two builds took turns at one scenario, the ratio of new to base in each turn."""
        if len(self.pairings) > 1:
            return []
        runs = sorted(
            (trial.started_at, is_new, trial.speed[self.metric])
            for is_new, side in enumerate((self.pairings[0].base, self.pairings[0].new))
            for trial in side
            if self.metric in trial.speed
        )
        if len({start for start, _, _ in runs}) < len(runs):
            return []
        ratios, two = [], dict[int, float]()
        for _, is_new, time in runs:
            two[is_new] = time
            if len(two) == 2:
                ratios.append(two.pop(1) / two.pop(0))
        return ratios if len(ratios) >= max(MIN_RUNS, _SHARE_IN_TWOS * len(runs) / 2) else []

    def ratio(self) -> Estimate:
        """A ratio for each turn cancels the hosts' drift, and one for each scenario their sizes."""
        if turns := self.turns():
            return Estimate.of(turns)
        values = self.values(self.metric)
        if len(values) == 1:
            return Estimate.of(values[0][1]).over(Estimate.of(values[0][0]))
        mean = statistics.geometric_mean
        return Estimate.of([mean(new) / mean(base) for base, new in values])

    def means(self, key: str) -> BothMeans | None:
        values, mean = self.values(key), statistics.geometric_mean
        if not values:
            return None
        base, new = (mean(mean(pair[side]) for pair in values) for side in (0, 1))
        return BothMeans(base=base, new=new)


def speed_changes(
    pairings: Sequence[Pairing], threshold: float, confidence: float
) -> list[JudgedTime]:
    """One entry for each time that has enough runs. `confidence` holds for all of them at once."""
    return _changes(pairings, TIMES, threshold, confidence, _judge_time)


def tail_changes(
    pairings: Sequence[Pairing], threshold: float, confidence: float
) -> list[JudgedTime]:
    """The same for the 99th percentiles, of the runs that have them."""
    return _changes(pairings, TAILS, threshold, confidence, _judge_tail)


def _changes(
    pairings: Sequence[Pairing],
    metrics: Sequence[str],
    threshold: float,
    confidence: float,
    judge: Callable[[_Sample, float, float], str],
) -> list[JudgedTime]:
    samples = [sample for metric in metrics for sample in _samples(pairings, metric)]
    samples.sort(key=lambda sample: sample.name)
    parts = [part for sample in samples for part in _parts(sample)]
    tail = (1 - confidence) / max(1, len(samples) + len(parts))

    def change(sample: _Sample) -> JudgedTime:
        return _change(sample, judge(sample, threshold, tail), tail)

    # A part is there to show a slowdown that the mean of its pool hides, and for nothing else.
    slower = [one for one in map(change, parts) if one.judgement == "slower"]
    return [*map(change, samples), *slower]


def unjudged(pairings: Sequence[Pairing], metrics: Sequence[str] = TIMES) -> list[int]:
    """The indices of the scenarios whose speed was judged neither alone nor in a pool."""
    samples = (sample for metric in metrics for sample in _samples(pairings, metric))
    judged = {id(pairing) for sample in samples for pairing in sample.pairings}
    return [index for index, pairing in enumerate(pairings) if id(pairing) not in judged]


def _samples(pairings: Sequence[Pairing], metric: str) -> Iterator[_Sample]:
    """A scenario with enough runs stands alone. The rest are pooled, by back end."""
    pools: dict[str, list[Pairing]] = {}
    for pairing in pairings:
        runs = min(len(_values(side, metric)) for side in (pairing.base, pairing.new))
        if runs >= MIN_RUNS:
            yield _Sample(pairing.name, metric, [pairing])
        # A delay takes as long in any build, and would water the ratio down.
        elif runs and not pairing.has_faults:
            pools.setdefault(pairing.backend, []).append(pairing)
    for backend, pool in pools.items():
        if len(pool) >= MIN_RUNS:
            yield _Sample(f"{len(pool)} scenarios on {backend}", metric, pool)


def _parts(pool: _Sample) -> Iterator[_Sample]:
    """The scenarios of a pool that have one setting in common, each such set once."""
    members: dict[str, list[int]] = {}
    for index, pairing in enumerate(pool.pairings):
        for trait in pairing.traits:
            members.setdefault(trait, []).append(index)
    for indices, trait in {tuple(indices): trait for trait, indices in members.items()}.items():
        if MIN_RUNS <= len(indices) < len(pool.pairings):
            name = f"{len(indices)} scenarios on {pool.pairings[0].backend} with {trait}"
            yield _Sample(name, pool.metric, [pool.pairings[index] for index in indices])


def _judge_time(sample: _Sample, threshold: float, tail: float) -> str:
    ratio = sample.ratio()
    (low, high), limit = ratio.interval(tail), 1 + threshold
    if ratio.value > limit:
        return "slower" if low > 1 else "unclear"
    if ratio.interval(_UNSEEN_TAIL)[1] >= 1 + UNSEEN_FACTOR * threshold:
        return "unclear"
    return "faster" if ratio.value < 1 / limit and high < 1 else "same"


def _judge_tail(sample: _Sample, threshold: float, tail: float) -> str:
    """Noise alone is no doubt here, since few hosts are quiet enough to rule a change out."""
    ratio, limit = sample.ratio(), 1 + TAIL_FACTOR * threshold
    if ratio.value <= limit:
        return "faster" if ratio.value < 1 / limit and ratio.interval(tail)[1] < 1 else "same"
    own = replace(ratio, log_value=ratio.log_value + math.log(_own_share(sample)))
    low = own.interval(tail)[0]
    if own.value > limit and low > 1 + threshold:
        return "slower"
    return "unclear" if own.interval(_UNSEEN_TAIL)[0] > limit else "noisy"


def _own_share(sample: _Sample) -> float:
    """The share of the new build's 99th percentile that busier hosts do not account for."""
    calls, experts = sample.means(sample.metric), sample.means(HOST_TAIL)
    if calls is None or experts is None:
        return 1.0
    delay_us = _HOST_DELAY_FACTOR * max(0.0, experts.new - experts.base)
    return max(calls.base, calls.new - delay_us) / calls.new


def _change(sample: _Sample, judgement: str, tail: float) -> JudgedTime:
    ratio = sample.ratio()
    low, high = ratio.interval(tail)
    values = sample.values(sample.metric)
    mean = statistics.geometric_mean
    ratios = [mean(new) / mean(base) for base, new in values]
    worst = max(range(len(ratios)), key=ratios.__getitem__)
    return JudgedTime(
        scenario=sample.name,
        metric=sample.metric,
        judgement=judgement,
        base=mean(mean(base) for base, _ in values),
        new=mean(mean(new) for _, new in values),
        change=ratio.value - 1,
        interval=[low - 1, high - 1],
        worst=ScenarioChange(scenario=sample.pairings[worst].name, change=ratios[worst] - 1)
        if len(values) > 1
        else None,
        runs=BothCounts(base=sum(len(b) for b, _ in values), new=sum(len(n) for _, n in values)),
        in_turns=bool(sample.turns()),
        # The same bytes over that time, so no further test.
        gb_per_s=sample.means(sample.metric.replace("_us", "_gb_per_s")),
    )


def _values(trials: Sequence[Trial], key: str) -> list[float]:
    return [trial.speed[key] for trial in trials if key in trial.speed]

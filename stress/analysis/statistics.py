"""Intervals and tests for a few runs. A sample is always a run, never a step.

The steps of one run share its processes, its memory layout and its neighbours on the host, so a
million of them say no more about the next run than their median does.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BISECTIONS = 60
_T_PANELS = 4096
_SHUFFLES, _SHUFFLES_AT_ONCE = 20_000, 1000


def proportion_interval(hits: int, runs: int, confidence: float = 0.95) -> tuple[float, float]:
    """The Clopper-Pearson interval, which holds for any number of runs."""
    tail = (1 - confidence) / 2
    ways = np.array([_log_comb(runs, k) for k in range(hits + 1)])

    def at_most(count: int, p: float) -> float:
        k = np.arange(count + 1)
        return float(np.exp(ways[k] + k * math.log(p) + (runs - k) * math.log1p(-p)).sum())

    low = _solve(lambda p: at_most(hits - 1, p), 1 - tail, 1.0) if hits else 0.0
    return low, _solve(lambda p: at_most(hits, p), tail, 1.0) if hits < runs else 1.0


def count_interval(events: int, confidence: float = 0.95) -> tuple[float, float]:
    """The exact interval for the mean of a Poisson count."""
    tail, top = (1 - confidence) / 2, 2.0 * events + 50
    factorials = np.array([math.lgamma(k + 1) for k in range(events + 1)])

    def at_most(count: int, mean: float) -> float:
        k = np.arange(count + 1)
        return float(np.exp(k * math.log(mean) - mean - factorials[k]).sum())

    low = _solve(lambda mean: at_most(events - 1, mean), 1 - tail, top) if events else 0.0
    return low, _solve(lambda mean: at_most(events, mean), tail, top)


def more_often_p(hits: int, runs: int, other_hits: int, other_runs: int) -> float:
    """Fisher's exact test, one-sided: the chance of so many `hits` if both sides are alike."""
    total = hits + other_hits
    every = _log_comb(runs + other_runs, total)
    splits = range(hits, min(runs, total) + 1)
    ways = (_log_comb(runs, k) + _log_comb(other_runs, total - k) for k in splits)
    return min(1.0, sum(math.exp(log_ways - every) for log_ways in ways))


def t_quantile(tail: float, freedom: float) -> float:
    """What Student's t exceeds with chance `tail`, which is at most a half."""
    # With t = sqrt(freedom) * tan(angle), the angle's density is a power of its cosine.
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), _T_PANELS + 1)
    masses = np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)
    below = np.append(0, masses.cumsum()) / masses.sum()
    return math.sqrt(freedom) * math.tan(np.interp(1 - 2 * tail, below, edges))


@dataclass(frozen=True)
class Estimate:
    """A time or a ratio of times. It is worked out on logarithms, since noise multiplies."""

    log_value: float
    log_error: float
    freedom: float

    @classmethod
    def of(cls, values: ArrayLike) -> "Estimate":
        """The geometric mean of two or more."""
        logs = np.log(values)
        return cls(float(logs.mean()), float(logs.std(ddof=1)) / len(logs) ** 0.5, len(logs) - 1)

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio of two estimates, by Welch's method, so their noise may differ."""
        error = math.hypot(self.log_error, other.log_error)
        spread = sum(side.log_error**4 / side.freedom for side in (self, other))
        freedom = error**4 / spread if spread else self.freedom + other.freedom
        return Estimate(self.log_value - other.log_value, error, freedom)

    @property
    def value(self) -> float:
        return math.exp(self.log_value)

    def interval(self, tail: float) -> tuple[float, float]:
        """The bounds that the true value exceeds, on each side, with chance `tail`."""
        margin = min(50.0, t_quantile(tail, self.freedom) * self.log_error)
        return math.exp(self.log_value - margin), math.exp(self.log_value + margin)


def logrank_scores(lengths: Sequence[int], failed: Sequence[bool]) -> NDArray[np.float64]:
    """For each run, its failure less the failures that a run of its length has on average.

    An early failure scores high and a long clean run low, so arms can be told apart even when
    every run of both fails.
    """
    _, at = np.unique(lengths, return_inverse=True)
    still_running = np.bincount(at)[::-1].cumsum()[::-1]
    hazard = (np.bincount(at, failed) / still_running).cumsum()
    scores: NDArray[np.float64] = np.asarray(failed, float) - hazard[at]
    return scores


def shuffled_p(values: ArrayLike, groups: Sequence[Hashable], blocks: Sequence[Hashable]) -> float:
    """The chance that the groups' means differ so much if the group makes no difference.

    Values are shuffled only within their block, so what differs between blocks has no say.
    """
    centred, group_of, block_of = np.array(values, float), _numbered(groups), _numbered(blocks)
    members = [np.flatnonzero(block_of == block) for block in range(block_of.max() + 1)]
    for rows in members:
        centred[rows] -= centred[rows].mean()
    sizes = np.bincount(group_of)
    weights = np.eye(len(sizes))[group_of] / np.sqrt(sizes)
    # Rounding must not break the tie between a shuffle and the same split in another order.
    seen = ((centred @ weights) ** 2).sum() * (1 - 1e-9) - 1e-18
    generator, as_large = np.random.default_rng(0), 0
    shuffles = np.tile(centred, (_SHUFFLES_AT_ONCE, 1))
    for _ in range(_SHUFFLES // _SHUFFLES_AT_ONCE):
        for rows in members:
            shuffles[:, rows] = generator.permuted(shuffles[:, rows], axis=1)
        as_large += int((((shuffles @ weights) ** 2).sum(axis=1) >= seen).sum())
    return (as_large + 1) / (_SHUFFLES + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them all stays within the level."""
    adjusted, floor = [1.0] * len(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = floor = min(1.0, max(floor, p_values[index] * (len(p_values) - place)))
    return adjusted


def _numbered(labels: Sequence[Hashable]) -> NDArray[np.intp]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.intp)


def _log_comb(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _solve(falling: Callable[[float], float], wanted: float, top: float) -> float:
    low, high = 0.0, top
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if middle in (low, high):
            break
        low, high = (middle, high) if falling(middle) > wanted else (low, middle)
    return low

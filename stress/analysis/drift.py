"""Whether something that should stay level has grown over a long run."""

import itertools
import statistics
from dataclasses import dataclass

from stress.kinds import Word

MIN_SAMPLES = 15
_MAX_POINTS = 128
# Caches and pools fill in this share of the time.
_WARM_UP = 0.2
_STRETCHES = 4


class Metric(Word):
    GPU_MEMORY = "gpu_memory"
    HOST_MEMORY = "host_memory"
    FILE_DESCRIPTORS = "file_descriptors"
    LATENCY = "latency"

    @property
    def unit(self) -> str:
        return {Metric.FILE_DESCRIPTORS: "descriptors", Metric.LATENCY: "us"}.get(self, "bytes")

    def spelled(self, value: float) -> str:
        if self.unit == "bytes":
            return f"{value / 2**20:,.1f} MiB"
        return f"{value:,.0f} {self.unit}"


class TimeSeries:
    """Times and values, thinned evenly so that a week takes no more room than a minute."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self.samples = 0
        self._stride = 1

    def add(self, time_s: float, value: float) -> None:
        if self.samples % self._stride == 0:
            self.points.append((time_s, value))
        self.samples += 1
        if len(self.points) > _MAX_POINTS:
            self.points, self._stride = self.points[::2], 2 * self._stride


@dataclass(frozen=True)
class Trend:
    # The usual level early on, and the lowest of the last stretch: noise only ever adds.
    first: float
    last: float
    drifted: bool


def trend_of(series: TimeSeries, metric: Metric, limit: float) -> Trend | None:
    """None with too few samples. Latency's `limit` is a share, and the others' an amount."""
    if len(series.points) < MIN_SAMPLES:
        return None
    values = [value for _, value in series.points[round(_WARM_UP * len(series.points)) :]]
    edges = [len(values) * n // _STRETCHES for n in range(_STRETCHES + 1)]
    stretches = [values[start:end] for start, end in itertools.pairwise(edges)]
    first, last = statistics.median(stretches[0]), min(stretches[-1])
    if metric is Metric.LATENCY:
        return Trend(first, last, last > first * (1 + limit))
    # One allocation that is then kept is no leak, however large.
    noise = limit / 16
    rises = sum(min(b) - min(a) > noise for a, b in itertools.pairwise(stretches))
    return Trend(first, last, last - first > limit and rises >= 2)


def growth(metric: Metric, owner: str, trend: Trend) -> str:
    first, last = metric.spelled(trend.first), metric.spelled(trend.last)
    return f"{metric} of {owner} grew from {first} to {last}"

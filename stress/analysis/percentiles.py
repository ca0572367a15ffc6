"""A run's 99th percentile call, estimated from the summaries of its windows, in constant memory.

A summary gives three of its calls: the median, the 99th percentile and the longest. The calls
between them are filled in, and all windows of all ranks are then counted together. The filling
falls off with the inverse of a call's place from the top, so two slow calls do not pass for many.
"""

import numpy as np
from numpy.typing import NDArray

# A rank with fewer calls than this has no 99th percentile.
MIN_CALLS = 100
_SHORTEST_S, _BIN_RATIO, _BINS = 1e-8, 1.005, 6000
# The slower half of a window's calls is cut into this many slices, which narrow towards the top.
_SLICES = 16

Floats = NDArray[np.float64]


class CallTimes:
    """The durations of one phase's calls in one run."""

    def __init__(self) -> None:
        self.calls = 0.0
        self._slower_half = np.zeros(_BINS)

    def add(self, count: Floats, p50_s: Floats, p99_s: Floats, max_s: Floats) -> None:
        """Each array has a value for each window. A window with a missing value is left out."""
        windows = np.column_stack([count, p50_s, p99_s, max_s])
        windows = windows[np.isfinite(windows).all(axis=1) & (count >= 1)]
        count = windows[:, :1]
        p50, p99, longest = np.hsplit(np.log(windows[:, 1:].clip(min=_SHORTEST_S)), 3)
        # Places count from the longest call, which has place 1.
        p50_place, p99_place = count - count // 2, count - count * 99 // 100
        edges = np.ceil(p50_place ** np.linspace(0, 1, _SLICES) - 1e-9)
        calls = np.diff(edges, prepend=0)
        rarity = 1 / (edges - (calls - 1).clip(min=0) / 2)
        top, middle = 1 / p99_place, 1 / p50_place
        upper = longest + (p99 - longest) * (1 - rarity) / (1 - top).clip(min=1e-12)
        lower = p99 + (p50 - p99) * (top - rarity) / (top - middle).clip(min=1e-12)
        logs = np.where(rarity >= top, upper, lower)
        bins = np.rint((logs - np.log(_SHORTEST_S)) / np.log(_BIN_RATIO)).clip(0, _BINS - 1)
        self._slower_half += np.bincount(bins.astype(np.intp).ravel(), calls.ravel(), _BINS)
        self.calls += float(count.sum())

    def p99_s(self) -> float:
        place = self.calls - self.calls * 99 // 100
        from_the_top = int(np.searchsorted(self._slower_half[::-1].cumsum(), place))
        return _SHORTEST_S * _BIN_RATIO ** (_BINS - 1 - from_the_top)

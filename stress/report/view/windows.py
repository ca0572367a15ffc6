"""The summaries of `phases`, gathered by phase, rank and stretch of time."""

import warnings

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stress.report.view.scan import codes

Floats = NDArray[np.float64]

PHASES = ("rebalance", "sync", "attention", "dispatch", "experts", "side_traffic", "combine")
# The calls in which a rank needs its peers.
WAITING = ("rebalance", "sync", "dispatch", "side_traffic", "combine")
BINS = 128
_MEANS = ("duration_s", "p50_s", "p99_s", "rows")
# A summary spans about half a second. Until bins are wide, it is spread over all that it covers.
_NARROW_S, _WIDE_S = 0.25, 4.0


class Windows:
    """Bins start narrow and are merged in pairs as the run turns out to be longer."""

    def __init__(self, ranks: int, origin_s: float) -> None:
        self.origin_s, self.width_s = origin_s, _NARROW_S
        self._shape = (len(PHASES), ranks, BINS)
        names = ("calls", "counted_calls", "max_s", *_MEANS)
        self._cells = {name: np.zeros(self._shape) for name in names}
        self._used = 0
        # When each rank last ended a call.
        self.ended_s = np.full(ranks, -np.inf)

    def add(self, table: pa.Table, wanted: NDArray[np.bool_]) -> None:
        phase, exit_s = codes(table["phase"], PHASES), table["exit_s"].to_numpy()
        rows = np.flatnonzero(wanted & (phase >= 0) & np.isfinite(exit_s))
        if not len(rows):
            return
        rank, exit_s = table["rank"].fill_null(0).to_numpy()[rows], exit_s[rows]
        np.maximum.at(self.ended_s, rank, exit_s)
        while exit_s.max() >= self.origin_s + BINS * self.width_s:
            self._widen()
        bins = self._bins(exit_s)
        self._used = max(self._used, int(bins.max()) + 1)
        cells = (phase[rows] * self._shape[1] + rank) * BINS + bins
        calls = table["count"].fill_null(1).to_numpy()[rows].astype(np.float64)
        if self.width_s < _WIDE_S:
            enter_s = np.fmin(table["enter_s"].to_numpy()[rows], exit_s)
            covered = bins - self._bins(enter_s) + 1
            back = np.arange(covered.sum()) - np.repeat(covered.cumsum() - covered, covered)
            rows, cells = np.repeat(rows, covered), np.repeat(cells, covered) - back
            calls = np.repeat(calls / covered, covered)
        self._gather(table, rows, cells, calls)

    @property
    def times_s(self) -> Floats:
        """The middle of each bin."""
        return self.origin_s + (np.arange(self._used, dtype=np.float64) + 0.5) * self.width_s

    @property
    def phases(self) -> list[str]:
        return [phase for phase in PHASES if self._of("calls", phase).any()]

    def mean(self, column: str, phase: str) -> Floats:
        """[rank, bin], over calls. NaN where there was none."""
        calls = self._of("counted_calls" if column == "rows" else "calls", phase)
        return self._of(column, phase) / np.where(calls > 0, calls, np.nan)

    def longest_s(self, phase: str) -> Floats:
        return np.where(self._of("calls", phase) > 0, self._of("max_s", phase), np.nan)

    def _of(self, name: str, phase: str) -> Floats:
        return self._cells[name][PHASES.index(phase), :, : self._used]

    def _bins(self, times_s: Floats) -> NDArray[np.int64]:
        return ((times_s - self.origin_s) / self.width_s).clip(0, BINS - 1).astype(np.int64)

    def _gather(
        self, table: pa.Table, rows: NDArray[np.intp], cells: NDArray[np.int64], calls: Floats
    ) -> None:
        flat = {name: values.reshape(-1) for name, values in self._cells.items()}
        np.add.at(flat["calls"], cells, calls)
        np.maximum.at(flat["max_s"], cells, table["max_s"].fill_null(0).to_numpy()[rows])
        for name in _MEANS:
            np.add.at(flat[name], cells, calls * table[name].fill_null(0).to_numpy()[rows])
        np.add.at(flat["counted_calls"], cells, calls * np.asarray(table["rows"].is_valid())[rows])

    def _widen(self) -> None:
        self.width_s *= 2
        if not self._used:
            return
        self._used = (self._used + 1) // 2
        for name, cells in self._cells.items():
            merge = np.maximum if name == "max_s" else np.add
            cells[..., : BINS // 2] = merge(cells[..., ::2], cells[..., 1::2])
            cells[..., BINS // 2 :] = 0


def median_rank(values: Floats) -> Floats:
    """The upper median of each bin, so that with two ranks it is the one that waits."""
    with warnings.catch_warnings():
        # A bin in which no call ended is a gap in the chart.
        warnings.simplefilter("ignore", RuntimeWarning)
        return np.asarray(np.nanquantile(values, 0.5, axis=0, method="higher"))

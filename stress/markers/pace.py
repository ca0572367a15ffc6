"""How long a rank takes between its calls, step by step. That is how late it comes to the next.

Each time is a difference on one clock, so ranks on different hosts can be compared.
"""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stress.markers import position as at
from stress.markers.load import Load, unpack_loads
from stress.markers.position import Point, Schedule, Stage
from stress.markers.ring import POSITION, TIME, VALUE

MAX_BINS = 256
# Folding costs about the same for ten markers as for a thousand.
_FOLD_MARKERS = 2048
_STEP, _OWN, _CALLS, _ROWS, _STARVED, _COUNT, _LOADS = range(7)


@dataclass(frozen=True, kw_only=True)
class Pace:
    """One entry for each bin of steps. Bins start as single steps, and widen as a run goes on."""

    first_steps: NDArray[np.int64]
    # The least time that one of its steps spent outside dispatch and combine, and inside them.
    own_s: NDArray[np.float64]
    calls_s: NDArray[np.float64]
    # The most rows that its experts received in one step.
    rows: NDArray[np.float64]
    # The mean time in a step for which the rank was ready to run and had no core, inside its
    # calls too. 0 if its markers said when that was, and it has been taken out of `own_s`.
    starved_s: NDArray[np.float64]
    # With requests: [bins, parts of a `Load`]. They and `rows` are then those of the very step
    # that took `own_s`, since the steps of a bin differ.
    loads: NDArray[np.float64] | None = None


class PaceMeter:
    """Only checked steps count, since only they say how many rows they had."""

    def __init__(self, schedule: Schedule) -> None:
        self._waits = np.array([schedule.waits(at.pack(Stage.STEPS, point=p)) for p in Point])
        self._experts_exits = (Point.EXPERTS_EXIT, Point.EXPERTS_EXIT_B)
        self._points = len(schedule.round_points) * schedule.layers
        self._unfolded = np.empty((0, 3), np.int64)
        self._attends = schedule.attention_tp > 0
        self._bins = np.empty((0, _LOADS + self._attends * len(Load._fields)))
        self._width = 1
        self._starvation: list[tuple[int, int]] = []

    def note_starvation(self, now_ns: int, total_ns: int) -> None:
        """A reading of the kernel's count, for markers that a GPU writes and that lack it."""
        # While the count stands still, only the first and the latest reading say anything.
        if [total for _, total in self._starvation[-2:]] == [total_ns] * 2:
            self._starvation.pop()
        self._starvation.append((now_ns, total_ns))

    def add(self, markers: NDArray[np.int64]) -> None:
        """[n, 3], in order."""
        self._unfolded = np.concatenate([self._unfolded, markers])
        if len(self._unfolded) >= _FOLD_MARKERS:
            self._fold()

    def pace(self) -> Pace:
        self._fold()
        bins = self._bins
        return Pace(
            first_steps=bins[:, _STEP].astype(np.int64),
            own_s=bins[:, _OWN].clip(min=0) / 1e9,
            calls_s=bins[:, _CALLS] / 1e9,
            rows=bins[:, _ROWS],
            starved_s=bins[:, _STARVED] / bins[:, _COUNT] / 1e9,
            loads=bins[:, _LOADS:] if self._attends else None,
        )

    def _fold(self) -> None:
        """A step is complete once the next has begun."""
        markers = self._unfolded[self._unfolded[:, POSITION] > at.pack(Stage.STEPS)]
        steps = markers[:, POSITION] >> at.STEP_SHIFT & at.STEP_MASK
        # A step's time runs until the next one's first call, whatever comes between them.
        steps -= _between_steps(markers[:, POSITION] & at.POINT_MASK)
        starts = np.flatnonzero(np.diff(steps, prepend=-1))
        self._unfolded = markers[starts[-1] :] if len(starts) else markers
        if len(starts) > 1:
            self._keep(self._steps_of(markers[: starts[-1] + 1], steps, starts))

    def _steps_of(
        self, markers: NDArray[np.int64], steps: NDArray[np.int64], starts: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        """A row for each whole step. The last marker is the first of the next."""
        first, points = starts[:-1], markers[:-1, POSITION] & at.POINT_MASK
        gaps_ns, waits = np.diff(markers[:, TIME]), self._waits[points]
        counted = np.isin(points, self._experts_exits) & (markers[:-1, VALUE] >= 0)
        starved_ns = np.diff(self._starved_ns(markers[starts, TIME]))
        own_ns = gaps_ns
        if markers[0, VALUE] < -1:
            own_ns = gaps_ns - np.diff(np.maximum.accumulate(-2 - markers[:, VALUE]))
            starved_ns[:] = 0
        # Rests and rebalances are neither a rank's own work nor a call of the library.
        in_step = ~_between_steps(points)
        in_call = waits & in_step & (points != Point.SIDE_ENTER)
        # What follows either is, as in any other step, the making of the first batch.
        is_own = ~waits & (points != Point.IDLE_ENTER)
        sums = [own_ns * is_own, gaps_ns * in_call, markers[:-1, VALUE] * counted]
        rows = np.column_stack(
            [
                steps[first],
                *(np.add.reduceat(values, first) for values in sums),
                starved_ns,
                np.ones(len(first)),
            ]
        )
        if self._attends:
            said = np.where(points == Point.ATTENTION_ENTER, markers[:-1, VALUE], 0)
            rows = np.column_stack([rows, unpack_loads(np.maximum.reduceat(said, first))])
        # Markers can be overwritten before they are read.
        counts = np.add.reduceat(in_step.astype(np.int64), first)
        whole = (counts >= self._points) & (counts <= self._points + 2)
        whole &= (np.diff(steps[starts]) == 1) | (steps[starts[1:]] == at.STEP_MASK)
        return np.compress(whole & np.logical_or.reduceat(counted, first), rows, axis=0)

    def _starved_ns(self, times_ns: NDArray[np.int64]) -> NDArray[np.float64]:
        readings = self._starvation or [(0, 0)]
        totals: NDArray[np.float64] = np.interp(times_ns, *np.array(readings, np.float64).T)
        earlier = sum(now_ns <= times_ns[-1] for now_ns, _ in readings)
        del self._starvation[: max(0, earlier - 1)]
        return totals

    def _keep(self, steps: NDArray[np.float64]) -> None:
        rows = np.concatenate([self._bins, steps])
        if not len(rows):
            return
        while rows[-1, _STEP] // self._width >= MAX_BINS:
            self._width *= 2
        rows[:, _STEP] -= rows[:, _STEP] % self._width
        first = np.flatnonzero(np.diff(rows[:, _STEP], prepend=-1))
        folds = (np.minimum, np.minimum, np.minimum, np.maximum, np.add, np.add)
        self._bins = np.column_stack(
            [fold.reduceat(column, first) for fold, column in zip(folds, rows.T, strict=False)]
        )
        if self._attends:
            quickest = rows[np.lexsort((rows[:, _OWN], rows[:, _STEP]))[first]]
            self._bins[:, _ROWS] = quickest[:, _ROWS]
            self._bins = np.column_stack([self._bins, quickest[:, _LOADS:]])


def _between_steps(points: NDArray[np.int64]) -> NDArray[np.bool_]:
    return (points >= Point.IDLE_ENTER) & (points <= Point.REBALANCE_EXIT)


class Starvation:
    """The kernel's count of the time for which this thread was ready to run and had no core."""

    def __init__(self) -> None:
        try:
            self._fd: int | None = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        except OSError:
            self._fd = None

    def value(self) -> int:
        """For a marker that has no rows to tell. It is negative, so nobody takes it for rows."""
        return -1 if self._fd is None else -2 - int(os.pread(self._fd, 64, 0).split()[1])

"""The longest time between two markers of a step, from which `deadlines.step: auto` learns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stress.markers import position as at
from stress.markers.load import Load
from stress.markers.position import Point, Stage
from stress.markers.ring import POSITION, TIME, VALUE

# What follows these is planned, and says nothing of how long the next step should take.
_PAUSES = (Point.IDLE_ENTER, Point.REBALANCE_ENTER)


@dataclass(frozen=True)
class StepGap:
    """A step that one rank has completed."""

    load: Load
    longest_s: float


class GapMeter:
    """Follows one rank. Only checked steps are samples, since the others take less time."""

    def __init__(self, check_every: int) -> None:
        self._check_every = check_every
        # The markers of the step under way, after the last one of the step before.
        self._open = np.empty((0, 3), np.int64)
        self._latest: StepGap | None = None
        self._shapes: set[tuple[int, bool]] = set()

    def add(self, markers: NDArray[np.int64]) -> None:
        """[n, 3], in order. A step is complete once the next has begun."""
        in_steps = markers[markers[:, POSITION] >= at.pack(Stage.STEPS)]
        if not len(in_steps):
            return
        self._open = markers = np.concatenate([self._open, in_steps])
        # Each gap belongs to the step of the marker that ends it.
        steps = markers[1:, POSITION] >> at.STEP_SHIFT & at.STEP_MASK
        starts = np.flatnonzero(np.diff(steps, prepend=-1))
        if len(starts) < 2:
            return
        self._open, first = markers[starts[-1] :], starts[:-1]
        whole = markers[: starts[-1] + 1]
        paused = np.isin(whole[:-1, POSITION] & at.POINT_MASK, _PAUSES)
        longest_ns = np.maximum.reduceat(np.diff(whole[:, TIME]) * ~paused, first)
        attends = whole[1:, POSITION] & at.POINT_MASK == Point.ATTENTION_ENTER
        loads = np.maximum.reduceat(np.where(attends, whole[1:, VALUE], 0), first)
        self._shapes.update(_shape(Load.unpack(load)) for load in np.unique(loads).tolist())
        for index in np.flatnonzero(steps[first] % self._check_every == 0)[-1:]:
            self._latest = StepGap(Load.unpack(int(loads[index])), float(longest_ns[index]) / 1e9)

    def take(self) -> StepGap | None:
        """The latest sample, if there is one that has not been taken."""
        latest, self._latest = self._latest, None
        return latest

    def has_run(self, load: Load) -> bool:
        """Whether the rank has completed a step with a batch of this size and kind."""
        return _shape(load) in self._shapes


def _shape(load: Load) -> tuple[int, bool]:
    return load.tokens, load.prefills > 0

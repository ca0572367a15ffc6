"""Decides which queue pairs wait in each pass. It can only delay, so whatever it does is legal.

It lets go as soon as the job can no longer do without what is held. So a correct library is
slowed and never stalled.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stress.markers import position as at
from stress.markers.position import Point, Stage
from stress.scenario.rdma_schedule import MAX_HOLDS, Hold
from stress.scenario.schema import Scenario
from stress.softnic.holds import call_of, holds_of
from stress.softnic.queues import UNLIMITED, Mask, Queues, RequestKind

# Every rank has a turn on the GPU between two passes. Barriers inside a node take up to four such
# turns with no request and no marker, so only a longer silence shows that the job waits for us.
STUCK_PASSES, STUCK_S = 6, 0.05
# With no marker from any rank for this long, or this share of a deadline, nothing is held.
_LONGEST_STANDSTILL_S, _SHARE_OF_A_DEADLINE = 3.0, 1 / 4


@dataclass
class _Active:
    hold: Hold
    first_call: int
    # By their ranks, ids and share. What they carry is known only as the run goes on.
    chosen: Mask
    has_acted: bool = False


class HoldScheduler:
    def __init__(self, scenario: Scenario, queues: Queues) -> None:
        self._queues, self._layers = queues, scenario.model.layers
        self._coming = holds_of(scenario)
        self._next = next(self._coming, None)
        self._active: list[_Active] = []
        deadline_s = min(scenario.deadlines.step_s, scenario.library_timeout_s or np.inf)
        self._longest_standstill_s = min(_LONGEST_STANDSTILL_S, _SHARE_OF_A_DEADLINE * deadline_s)
        self._posted = np.zeros(len(queues), np.int64)
        # By queue pair: its sender's call when it last posted, and the passes it has sat out.
        self._posted_in = np.zeros(len(queues), np.int64)
        self._waited = np.zeros(len(queues), np.int64)
        self._quiet_passes = 0
        # The latest holds that have kept a request waiting, and how many have.
        self.acted: deque[Hold] = deque(maxlen=MAX_HOLDS)
        self.num_acted = 0

    def held(self, positions: list[int], standstill_s: float, quiet_s: float) -> Mask:
        """Those that sit out the next pass.

        `standstill_s` counts from the last marker, and `quiet_s` from the last marker or request.
        """
        queues = self._queues
        held = np.zeros(len(queues), np.bool_)
        if self._next is None and not self._active:
            return held
        calls_by_rank = np.array([self._call_at(position) for position in positions])
        self._advance(calls_by_rank)
        calls, waiting = calls_by_rank[queues.source], queues.waiting
        self._posted_in = np.where(queues.records["posted"] > self._posted, calls, self._posted_in)
        self._posted = queues.records["posted"].copy()
        self._waited = np.where(waiting, self._waited + 1, 0)
        self._quiet_passes = self._quiet_passes + 1 if quiet_s else 0
        if standstill_s > self._longest_standstill_s:
            return held
        for active in self._active:
            covered = self._covered(active, calls)
            if not active.has_acted and (covered & waiting).any():
                active.has_acted = True
                self.acted.append(active.hold)
                self.num_acted += 1
            held |= covered & (self._waited < (active.hold.passes or UNLIMITED))
        if self._quiet_passes >= STUCK_PASSES and quiet_s >= STUCK_S and (held & waiting).any():
            # What was posted last is likeliest to be awaited. Leftovers of earlier calls stay
            # back for as long as the job can go on without them.
            age = np.where(held & waiting, calls - self._posted_in, UNLIMITED)
            held &= age != age.min()
        return held

    def _advance(self, calls_by_rank: NDArray[np.int64]) -> None:
        running = calls_by_rank[calls_by_rank < UNLIMITED]
        if not len(running):
            self._active = []
            return
        while self._next is not None and call_of(self._next, self._layers) <= running.max():
            hold, self._next = self._next, next(self._coming, None)
            self._active.append(_Active(hold, call_of(hold, self._layers), self._choose(hold)))
        slowest = running.min()
        self._active = [one for one in self._active if one.first_call + one.hold.calls > slowest]

    def _choose(self, hold: Hold) -> Mask:
        queues = self._queues
        chosen = queues.between(hold.from_rank, hold.to_rank)
        if hold.qp is not None:
            chosen &= queues.qp == hold.qp % (queues.qp.max() + 1)
        return chosen & (np.random.default_rng(hold.seed).random(len(queues)) < hold.share)

    def _covered(self, active: _Active, calls: NDArray[np.int64]) -> Mask:
        hold, records = active.hold, self._queues.records
        into = calls - active.first_call
        covered: Mask = active.chosen & (into >= 0) & (into < hold.calls)
        if hold.carrying is not None:
            writes = (
                records["sent"][:, RequestKind.WRITE] + records["stopped_at"][:, RequestKind.WRITE]
            )
            covered &= (writes > 0) == (hold.carrying == "data")
        return covered

    def _call_at(self, position: int) -> int:
        """-1 before the steps. A call lasts until the next one is entered."""
        if position == at.stage_exit(Stage.STEPS):
            return UNLIMITED
        if at.stage_of(position) is not Stage.STEPS:
            return -1
        _, step, layer, point = at.unpack(position)
        first = 2 * (step * self._layers + layer)
        return first - (point < Point.DISPATCH_ENTER) + (point >= Point.COMBINE_ENTER)

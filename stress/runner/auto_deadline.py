"""`deadlines.step: auto`: how long the ranks may stand still, from the run's own steps."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from stress.analysis.load import in_attention
from stress.faults.base import Effect
from stress.markers import position as at
from stress.markers.load import Load
from stress.markers.position import Point, Schedule, Stage
from stress.markers.status import RankStatus
from stress.scenario.schema import DEFAULT_STEP_S, Scenario
from stress.targets.reports import NodeReport, NodeTiming

SHORTEST_S = 0.5
# The deadline is this many times the longest gap that a step with this load should have.
_FACTOR = 10
# And this many times the most by which a standstill that then ended had outlasted that gap.
_NEAR_MISS_FACTOR = 4
# RDMA resends a lost packet only after its ACK timeout, which NCCL sets to 4.3 s.
_RESENDING_S = 10.0


@dataclass(frozen=True)
class Standstill:
    """The time since any rank last made progress."""

    idle_s: float
    # The part of it in which they had no chance to, or were at work, or that nobody watched.
    excused_s: float
    deadline_s: float
    # What set the deadline, in a few words.
    basis: str

    @property
    def share(self) -> float:
        """Of the deadline, that has been used. At 1 the run has stalled."""
        return (self.idle_s - self.excused_s) / self.deadline_s


class AutoDeadline:
    def __init__(self, scenario: Scenario, hosts: int) -> None:
        self._scenario, self._hosts = scenario, hosts
        self._schedule = Schedule.of(scenario)
        self._timings: dict[int, NodeTiming] = {}
        # For each order of magnitude of load, the latest step: its load, and then its longest gap.
        self._samples: dict[tuple[int, ...], tuple[float, ...]] = {}
        self._near_miss_s = self._overshoot_s = self._progress_s = 0.0
        # For each fault that is over: the step in which that was first seen.
        self._over_in: dict[int, int] = {}

    def take(self, report: NodeReport) -> None:
        if report.timing is None:
            return
        self._timings[report.node] = report.timing
        for gap in report.timing.gaps:
            magnitude = tuple((part.bit_length() + 1) // 2 for part in gap.load)
            self._samples[magnitude] = (*gap.load, gap.longest_s)

    def measure(
        self, statuses: Sequence[RankStatus], idle_s: float, undone: Collection[int]
    ) -> Standstill:
        """`statuses` are those of the ranks that still run, and `undone` the faults that ended.

        `idle_s` is what a fixed deadline would be held against.
        """
        nodes = {self._scenario.topology.node_of(status.rank) for status in statuses}
        timings = [self._timings[node] for node in nodes]
        progress_s = max(timing.progress_s for timing in timings)
        # Reports come at different times, and only what they all cover is known to be still.
        known_s = min(idle_s, *(t.progress_s + t.idle_s - progress_s for t in timings))
        counted_s = max(0.0, known_s - max(t.idle_s - t.counted_s for t in timings))
        usual_s = self._usual_gap_s(_loads_at_work(statuses))
        if progress_s != self._progress_s:
            self._near_miss_s = max(self._near_miss_s, self._overshoot_s)
        self._progress_s = progress_s
        planned = self._planned(statuses, undone)
        if any(timing.has_a_new_shape for timing in timings):
            planned.append((DEFAULT_STEP_S, "a new batch size may need a kernel to be compiled"))
        learned = self._learned(usual_s, any(status.load.prefills for status in statuses))
        deadline_s, basis = max([learned, *planned, *self._floors(statuses)])
        self._overshoot_s = 0.0 if planned else counted_s - usual_s
        excused_s = min(idle_s - counted_s, DEFAULT_STEP_S)
        return Standstill(idle_s, excused_s, deadline_s, basis)

    def _usual_gap_s(self, loads: Collection[Load]) -> float:
        """No step takes longer than an earlier one, times the most that a part of its load grew."""
        if not self._samples:
            return math.inf
        samples = np.array(list(self._samples.values()))
        # [loads, samples]
        growth = ((np.array([*loads])[:, None] + 1) / (samples[:, :-1] + 1)).max(axis=2)
        return float((growth.clip(min=1) * samples[:, -1]).min(axis=1).max())

    def _learned(self, usual_s: float, prefills: bool) -> tuple[float, str]:
        longest_s = self._scenario.deadlines.longest_step_s
        if math.isinf(usual_s):
            return longest_s if prefills else DEFAULT_STEP_S, "no step has been timed yet"
        if _FACTOR * usual_s >= longest_s:
            return longest_s, "no step with nearly this load has been quick"
        gap = f"the {1e3 * usual_s:,.1f} ms that a phase of this step should take"
        return _FACTOR * usual_s, f"{_FACTOR} times {gap}"

    def _floors(self, statuses: Sequence[RankStatus]) -> list[tuple[float, str]]:
        near_miss_s = min(_NEAR_MISS_FACTOR * self._near_miss_s, DEFAULT_STEP_S)
        floors = [
            (SHORTEST_S, "the shortest deadline"),
            (near_miss_s, f"the run has recovered from a pause of {self._near_miss_s:.2f} s"),
        ]
        if any(status.unreported_mismatch for status in statuses):
            floors.append((DEFAULT_STEP_S, "a rank is describing wrong data"))
        if self._hosts > 1 and all(map(self._needs_the_network, statuses)):
            floors.append((_RESENDING_S, "every rank is in its call, and the network may resend"))
        return floors

    def _needs_the_network(self, status: RankStatus) -> bool:
        schedule, position = self._schedule, status.position
        return (schedule.waits(position) or schedule.overlaps(position)) and not status.stopped

    def _planned(
        self, statuses: Sequence[RankStatus], undone: Collection[int]
    ) -> list[tuple[float, str]]:
        """The pauses that the scenario itself asks for around this step."""
        scenario, planned = self._scenario, []
        first, last = (edge(_step_of(status) for status in statuses) for edge in (min, max))
        if scenario.topology.has_soft_nic:
            planned.append((DEFAULT_STEP_S, "the soft NIC may hold requests back"))
        if any(status.position & at.POINT_MASK == Point.REBALANCE_ENTER for status in statuses):
            planned.append((DEFAULT_STEP_S, "the experts' weights are being moved"))
        for index in undone:
            self._over_in.setdefault(index, last)
        for index, fault in enumerate(scenario.faults):
            if fault.effect is Effect.LOAD or math.isinf(fault.stall_s):
                continue
            if fault.step <= last + 1 and first <= self._over_in.get(index, first) + 1:
                planned.append((DEFAULT_STEP_S, f"the fault {fault.kind} may be in force"))
        return planned


def _loads_at_work(statuses: Sequence[RankStatus]) -> set[Load]:
    """Context costs time only in attention. All the tokens may go to one rank's experts."""
    tokens = sum(status.load.tokens for status in statuses)
    attended = {status.load for status in statuses if in_attention(status)}
    return {load._replace(tokens=tokens) for load in attended or [Load()]}


def _step_of(status: RankStatus) -> int:
    in_steps = at.stage_of(status.position) is Stage.STEPS
    return status.position >> at.STEP_SHIFT & at.STEP_MASK if in_steps else 0

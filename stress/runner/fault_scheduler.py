"""Fires each cluster fault once every rank is waiting for it, and undoes it."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stress.faults.actions.process import FaultUpdate
from stress.faults.cluster_fault import ClusterFault, cluster_faults
from stress.markers.board import FaultEvent
from stress.runner.active_faults import ActiveFault, LabFault, active_faults, refuse_faults
from stress.runner.recorder import Recorder
from stress.runner.soft_nic import SoftNic
from stress.scenario.schema import Scenario
from stress.targets.synthetic.ledger import fault_row

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

__all__ = ["FaultScheduler", "refuse_faults"]

_UNDO_S = 10.0
# `ray job stop` sends SIGKILL 3 s after its SIGTERM, and faults are undone without us too.
_HURRIED_UNDO_S = 0.4
_LOOK_S = 0.01


@dataclass
class _ScheduledFault:
    index: int
    fault: ClusterFault
    active: ActiveFault
    started: bool = False
    # Whether it is known to be in force, or known to have failed.
    settled: bool = False
    released: bool = False
    over: bool = False

    @property
    def name(self) -> str:
        return f"faults[{self.index}] ({self.fault.kind})"

    @property
    def place(self) -> tuple[str, int, int]:
        return self.fault.phase, self.fault.step, self.fault.layer


class FaultScheduler:
    def __init__(self, scenario: Scenario, fleet: "Fleet", record: Recorder) -> None:
        self._scenario = scenario
        self._fleet = fleet
        self._record = record
        self._scheduled: dict[int, _ScheduledFault] = {}
        # Until this time the ranks were waiting for a fault to fire, which is not a stall.
        self.held_until_s = 0.0
        # Faults that did not act, or may still be in force.
        self.problems: list[str] = []

    def arm(self, nic: SoftNic | None, allow_commands: bool) -> None:
        """Raises `CannotStart` if a fault cannot act where the agents are."""
        faults = cluster_faults(self._scenario.faults)
        chosen = active_faults(self._scenario, self._fleet, nic, allow_commands)
        for index, active in chosen.items():
            self._scheduled[index] = _ScheduledFault(index, faults[index], active)
            self._note(self._scheduled[index], FaultEvent.ARMED)

    def tick(self, may_fire: bool) -> None:
        """Without `may_fire`, ranks that come to a gate are just let through."""
        for entry in self._scheduled.values():
            self._listen(entry)
        due = self._due()
        if not due:
            return
        self.held_until_s = self._record.now_s()
        # Faults of one place fire in order, and all before any rank goes on: a node that the
        # first has frozen would never come to the second's gate.
        for entry in due:
            if not (entry.started or entry.settled):
                self._start(entry, may_fire)
            if entry.started and not entry.settled:
                return
        for entry in due:
            entry.released = True
            # A frozen agent gets this when it wakes.
            self._fleet.call_all("inject", entry.index, timeout_s=0)

    def count_packets(self) -> None:
        """Called before any probe or stop, since only the run's own packets show a fault acting."""
        for entry in self._scheduled.values():
            if isinstance(entry.active, LabFault):
                entry.active.count_packets()

    def end(self, hurried: bool = False) -> None:
        """Undo what is in force, the latest first."""
        for entry in self._scheduled.values():
            if not entry.started:
                entry.active.end()
        in_force = [entry for entry in self._scheduled.values() if entry.started and not entry.over]
        hurried_end_s = time.monotonic() + _HURRIED_UNDO_S
        for entry in sorted(in_force, key=self._fired_order, reverse=True):
            patience_s = _UNDO_S + entry.fault.undo_timeout_s
            end_s = hurried_end_s if hurried else time.monotonic() + patience_s
            entry.active.end()
            while not self._listen(entry) and time.monotonic() < end_s:
                time.sleep(_LOOK_S)
            if not entry.over:
                self._take(
                    entry, FaultUpdate("stuck", "it was still being undone when the run ended")
                )

    def _start(self, entry: _ScheduledFault, may_fire: bool) -> None:
        fired = (self._scenario.faults[index] for index in self._record.fired)
        dead = {*self._fleet.lost, *(one.killed_node for one in fired)}
        node = entry.fault.stopped_node
        if node is not None and node in dead:
            self._take(entry, FaultUpdate("failed", f"node {node} was already dead"))
        elif may_fire:
            entry.started = True
            entry.active.start()
            self._listen(entry)

    def _fired_order(self, entry: _ScheduledFault) -> tuple[int, int, int, int]:
        fault = entry.fault
        return fault.step, fault.layer, ClusterFault.phases.index(fault.phase), entry.index

    def _due(self) -> list[_ScheduledFault]:
        waiting = [entry for entry in self._scheduled.values() if not entry.released]
        begun = next((entry for entry in waiting if entry.started), None)
        if begun is None:
            node_of, lost = self._scenario.topology.node_of, self._fleet.lost
            live = [s for s in self._record.statuses if not (s.ended or node_of(s.rank) in lost)]
            gates = {status.gate for status in live}
            begun = next((entry for entry in waiting if gates == {entry.index}), None)
        return [entry for entry in waiting if begun is not None and entry.place == begun.place]

    def _listen(self, entry: _ScheduledFault) -> bool:
        if entry.started and not entry.over:
            for update in entry.active.updates():
                self._take(entry, update)
        return entry.over

    def _take(self, entry: _ScheduledFault, update: FaultUpdate) -> None:
        entry.settled = True
        entry.over = update.is_last
        if update.event == "fired":
            self._note(entry, FaultEvent.FIRED)
        elif update.event == "failed":
            self.problems.append(f"{entry.name} did not act: {update.detail}")
            self._record.retract_firing(entry.index)
        elif update.event == "stuck":
            self.problems.insert(0, f"{entry.name} may still be in force: {update.detail}")
            self._record.stuck_faults.insert(0, self.problems[0])
        else:
            self._note(entry, FaultEvent.UNDONE)

    def _note(self, entry: _ScheduledFault, event: FaultEvent) -> None:
        record, nodes = self._record, entry.fault.nodes(self._scenario.topology)
        record.append([fault_row(entry.index, entry.fault, event, record.now_s(), nodes)])

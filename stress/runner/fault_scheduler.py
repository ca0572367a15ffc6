"""Fires each cluster fault once every synthetic rank is waiting for it."""

from typing import TYPE_CHECKING

from stress.faults.actions.process import FaultUpdate
from stress.faults.cluster_fault import cluster_faults
from stress.runner.active_faults import active_faults, refuse_faults
from stress.runner.fault_tracker import FaultTracker, TrackedFault
from stress.runner.recorder import Recorder
from stress.runner.soft_nic import SoftNic
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

__all__ = ["FaultScheduler", "refuse_faults"]


class FaultScheduler(FaultTracker):
    def __init__(self, scenario: Scenario, fleet: "Fleet", record: Recorder) -> None:
        super().__init__(record)
        self._scenario = scenario
        self._fleet = fleet
        self._released: set[int] = set()
        # Until this time the ranks were waiting for a fault to fire, which is not a stall.
        self.held_until_s = 0.0

    def arm(self, nic: SoftNic | None, allow_commands: bool) -> None:
        """Raises `CannotStart` if a fault cannot act where the agents are."""
        faults = cluster_faults(self._scenario.faults)
        chosen = active_faults(self._scenario, self._fleet, nic, allow_commands)
        for index, active in chosen.items():
            nodes = faults[index].nodes(self._scenario.topology)
            self._arm(TrackedFault(index, faults[index], active, nodes))

    def tick(self, may_fire: bool) -> None:
        """Without `may_fire`, ranks that come to a gate are just let through."""
        for entry in self._tracked.values():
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
            self._released.add(entry.index)
            # A frozen agent gets this when it wakes.
            self._fleet.call_all("inject", entry.index, timeout_s=0)

    def _start(self, entry: TrackedFault, may_fire: bool) -> None:
        fired = (self._scenario.faults[index] for index in self._record.fired)
        dead = {*self._fleet.lost, *(one.killed_node for one in fired)}
        node = entry.fault.stopped_node
        if node is not None and node in dead:
            self._take(entry, FaultUpdate("failed", f"node {node} was already dead"))
        elif may_fire:
            self._fire(entry)

    def _due(self) -> list[TrackedFault]:
        waiting = [entry for at, entry in self._tracked.items() if at not in self._released]
        begun = next((entry for entry in waiting if entry.started), None)
        if begun is None:
            node_of, lost = self._scenario.topology.node_of, self._fleet.lost
            live = [s for s in self._record.statuses if not (s.ended or node_of(s.rank) in lost)]
            gates = {status.gate for status in live}
            begun = next((entry for entry in waiting if gates == {entry.index}), None)
        return [entry for entry in waiting if begun is not None and _place(entry) == _place(begun)]


def _place(entry: TrackedFault) -> tuple[str, int, int]:
    return entry.fault.phase, entry.fault.step, entry.fault.layer

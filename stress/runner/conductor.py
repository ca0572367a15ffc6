"""Fires each cluster fault when every rank stands at its gate, and undoes it."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stress.faults.guardian import News
from stress.launch.ledger import fault_row
from stress.markers.board import FaultEvent
from stress.runner.holders import Holder, LabHolder, holders_for, refuse_faults
from stress.runner.record import Recorder
from stress.runner.soft_nic import SoftNic
from stress.scenario.cluster_faults import PHASES, ClusterFault, Command, FreezeNode, KillNode
from stress.scenario.rdma import RdmaFault
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

__all__ = ["Conductor", "refuse_faults"]

_UNDO_S = 10.0
# `ray job stop` sends SIGKILL 3 s after its SIGTERM, and faults are undone without us too.
_HURRIED_UNDO_S = 0.4
_LOOK_S = 0.01


@dataclass
class _Cue:
    index: int
    fault: ClusterFault
    holder: Holder
    started: bool = False
    # It is in force, or never will be.
    settled: bool = False
    released: bool = False
    over: bool = False

    @property
    def name(self) -> str:
        return f"faults[{self.index}] ({self.fault.kind})"

    @property
    def place(self) -> tuple[str, int, int]:
        return self.fault.phase, self.fault.step, self.fault.layer


class Conductor:
    def __init__(self, scenario: Scenario, fleet: "Fleet", record: Recorder) -> None:
        self._scenario = scenario
        self._fleet = fleet
        self._record = record
        self._cues: dict[int, _Cue] = {}
        # Until then the ranks were kept waiting by us, which is no stall.
        self.held_until_s = 0.0
        # Faults that did not act, or may still be in force.
        self.problems: list[str] = []

    def arm(self, nic: SoftNic | None, allow_commands: bool) -> None:
        """Raises `CannotStart` if a fault cannot act where the agents are."""
        for index, holder in holders_for(self._scenario, self._fleet, nic, allow_commands).items():
            fault = self._scenario.faults[index]
            assert isinstance(fault, ClusterFault)
            self._cues[index] = _Cue(index, fault, holder)
            self._note(self._cues[index], FaultEvent.ARMED)

    def tick(self, may_fire: bool) -> None:
        """Without `may_fire`, ranks that come to a gate are just let through."""
        for cue in self._cues.values():
            self._listen(cue)
        due = self._due()
        if not due:
            return
        self.held_until_s = self._record.now_s()
        # Faults of one place fire in order, and all before any rank goes on: a node that the
        # first has frozen would never come to the second's gate.
        for cue in due:
            if may_fire and not (cue.started or cue.settled):
                self._start(cue)
            if cue.started and not cue.settled:
                return
        for cue in due:
            cue.released = True
            # A frozen agent gets this when it wakes.
            self._fleet.call_all("release", cue.index, timeout_s=0)

    def count_packets(self) -> None:
        """Called before any probe or stop, since only the run's own packets show a fault acting."""
        for cue in self._cues.values():
            if isinstance(cue.holder, LabHolder):
                cue.holder.count_packets()

    def end(self, hurried: bool = False) -> None:
        """Undo what is in force, the latest first."""
        for cue in self._cues.values():
            if not cue.started:
                cue.holder.end()
        in_force = [cue for cue in self._cues.values() if cue.started and not cue.over]
        hurried_end_s = time.monotonic() + _HURRIED_UNDO_S
        for cue in sorted(in_force, key=self._fired_order, reverse=True):
            patience_s = _UNDO_S + (cue.fault.timeout if isinstance(cue.fault, Command) else 0)
            end_s = hurried_end_s if hurried else time.monotonic() + patience_s
            cue.holder.end()
            while not self._listen(cue) and time.monotonic() < end_s:
                time.sleep(_LOOK_S)
            if not cue.over:
                self._take(cue, News("stuck", "it was still being undone when the run ended"))

    def _start(self, cue: _Cue) -> None:
        fault, fired = cue.fault, (self._scenario.faults[index] for index in self._record.fired)
        dead = {*self._fleet.lost, *(one.node for one in fired if isinstance(one, KillNode))}
        if isinstance(fault, KillNode | FreezeNode) and fault.node in dead:
            self._take(cue, News("failed", f"node {fault.node} was already dead"))
            return
        cue.started = True
        cue.holder.start()
        self._listen(cue)

    def _fired_order(self, cue: _Cue) -> tuple[int, int, int, int]:
        return cue.fault.step, cue.fault.layer, PHASES.index(cue.fault.phase), cue.index

    def _due(self) -> list[_Cue]:
        waiting = [cue for cue in self._cues.values() if not cue.released]
        begun = next((cue for cue in waiting if cue.started), None)
        if begun is None:
            node_of, lost = self._scenario.topology.node_of, self._fleet.lost
            live = [s for s in self._record.statuses if not (s.ended or node_of(s.rank) in lost)]
            gates = {status.gate for status in live}
            begun = next((cue for cue in waiting if gates == {cue.index}), None)
        return [cue for cue in waiting if begun is not None and cue.place == begun.place]

    def _listen(self, cue: _Cue) -> bool:
        if cue.started and not cue.over:
            for news in cue.holder.news():
                self._take(cue, news)
        return cue.over

    def _take(self, cue: _Cue, news: News) -> None:
        cue.settled = True
        cue.over = news.is_last
        if news.event == "fired":
            self._note(cue, FaultEvent.FIRED)
        elif news.event == "failed":
            self.problems.append(f"{cue.name} did not act: {news.detail}")
            self._record.retract_firing(cue.index)
        elif news.event == "stuck":
            self.problems.insert(0, f"{cue.name} may still be in force: {news.detail}")
        else:
            self._note(cue, FaultEvent.UNDONE)

    def _note(self, cue: _Cue, event: FaultEvent) -> None:
        record, fault, nodes = self._record, cue.fault, cue.fault.nodes
        if isinstance(fault, RdmaFault):
            nodes = sorted(
                set(map(self._scenario.topology.node_of, (fault.from_rank, fault.to_rank)))
            )
        record.append([fault_row(cue.index, fault, event, record.now_s(), nodes)])

"""Follows the faults that the driver fires, records what becomes of each, and undoes them."""

import time
from dataclasses import dataclass, replace

from stress.faults.actions.process import FaultUpdate
from stress.faults.base import Fault
from stress.markers.board import FaultEvent
from stress.runner.active_faults import ActiveFault, LabFault
from stress.runner.recorder import Recorder
from stress.targets.synthetic.ledger import fault_row

_UNDO_S = 10.0
# `ray job stop` sends SIGKILL 3 s after its SIGTERM, and faults are undone without us too.
_HURRIED_UNDO_S = 0.4
_LOOK_S = 0.01


@dataclass
class TrackedFault:
    index: int
    fault: Fault
    active: ActiveFault
    nodes: list[int]
    # Whether it is known to be in force, or known to have failed.
    settled: bool = False
    started: bool = False
    over: bool = False

    @property
    def name(self) -> str:
        return f"faults[{self.index}] ({self.fault.kind})"


class FaultTracker:
    """Its subclasses decide when each fault is due."""

    def __init__(self, record: Recorder) -> None:
        self._record = record
        self._tracked: dict[int, TrackedFault] = {}
        self._started: list[TrackedFault] = []
        # Faults that did not act, or may still be in force.
        self.problems: list[str] = []

    def count_packets(self) -> None:
        """Called before any probe or stop, since only the run's own packets show a fault acting."""
        for entry in self._tracked.values():
            if isinstance(entry.active, LabFault):
                entry.active.count_packets()

    def end(self, hurried: bool = False) -> None:
        """Undo what is in force, the latest first."""
        for entry in self._tracked.values():
            if not entry.started:
                entry.active.end()
        hurried_end_s = time.monotonic() + _HURRIED_UNDO_S
        for entry in [entry for entry in reversed(self._started) if not entry.over]:
            patience_s = _UNDO_S + entry.fault.undo_timeout_s
            end_s = hurried_end_s if hurried else time.monotonic() + patience_s
            entry.active.end()
            while not self._listen(entry) and time.monotonic() < end_s:
                self._pause()
            if not entry.over:
                self._take(
                    entry, FaultUpdate("stuck", "it was still being undone when the run ended")
                )

    def _pause(self) -> None:
        time.sleep(_LOOK_S)

    def _arm(self, entry: TrackedFault) -> None:
        self._tracked[entry.index] = entry
        self._note(entry, FaultEvent.ARMED)

    def _fire(self, entry: TrackedFault) -> None:
        entry.started = True
        self._started.append(entry)
        entry.active.start()
        self._listen(entry)

    def _listen(self, entry: TrackedFault) -> bool:
        if entry.started and not entry.over:
            for update in entry.active.updates():
                self._take(entry, update)
        return entry.over

    def _take(self, entry: TrackedFault, update: FaultUpdate) -> None:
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

    def _note(self, entry: TrackedFault, event: FaultEvent) -> None:
        fault, now_s = entry.fault, self._record.now_s()
        row = fault_row(entry.index, fault, event, now_s, entry.nodes, fault.firing_rank)
        self._record.append([row if fault.at is None else replace(row, step=None, layer=None)])

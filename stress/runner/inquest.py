"""Follows a run from its first step to a first cause and a culprit, if it has any."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from stress.analysis.blame import blame
from stress.analysis.evidence import Culprit, Evidence
from stress.analysis.first_cause import first_cause
from stress.history.records import FailureRow
from stress.kinds import CulpritKind, FailureKind
from stress.runner.record import Recorder
from stress.runner.watch import Watch
from stress.scenario.rank_faults import Delay, Freeze, Hang, SmContention
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet


class Inquest:
    def __init__(
        self, scenario: Scenario, fleet: "Fleet", record: Recorder, on_tick: Callable[[], None]
    ) -> None:
        self._scenario = scenario
        self._record = record
        self._watch = Watch(scenario, fleet, record, on_tick)
        self._before_stop: Evidence | None = None
        self.first: FailureRow | None = None
        self.culprit: Culprit | None = None
        self.stragglers: tuple[int, ...] = ()
        # In shrink mode, the ranks that the others were to go on without.
        self.lost: tuple[int, ...] | None = None
        # What it is waiting for, if not for the next step.
        self.activity: str | None = None

    def follow(self) -> None:
        watch = self._watch
        watch.until_the_end_or_a_failure()
        if not self._record.observations:
            return
        self.activity = "gathering evidence"
        watch.settle()
        first, culprit = self._conclude(watch.evidence())
        is_a_loss = first.kind in (FailureKind.PROCESS_DIED, FailureKind.STALL)
        if self._scenario.survives and is_a_loss and culprit.ranks:
            self.activity = f"{first.kind}: waiting for the others to go on"
            watch.until_survivors_end(culprit.ranks)
            self.lost = culprit.ranks
        elif seconds := self._linger_s(first):
            self.activity = f"{first.kind}: up to {seconds:g} s for the library's own timeout"
            watch.linger(seconds, culprit.ranks)

    def before_stop(self) -> None:
        """Called however `follow` ended, while the ranks are still there."""
        self._before_stop = self._watch.evidence()

    def after_stop(self) -> None:
        """The run may have been cut short before the evidence was in, or wrong data came last."""
        observations = tuple(self._record.observations)
        if self.first is None and observations and self._before_stop is not None:
            self._conclude(dataclasses.replace(self._before_stop, observations=observations))

    def _conclude(self, evidence: Evidence) -> tuple[FailureRow, Culprit]:
        first = first_cause(evidence)
        culprit = blame(evidence, first)
        if first.source == "watchdog" and culprit.kind is CulpritKind.RANK:
            # The victims may be a call ahead or behind. The stall is where the culprit is.
            position = min(evidence.statuses[rank].position for rank in culprit.ranks)
            place = evidence.schedule.place(position)
            index = self._record.observations.index(first)
            first = dataclasses.replace(
                first, phase=place.phase, step=place.step, layer=place.layer
            )
            self._record.observations[index] = first
        self.first, self.culprit = first, culprit
        return first, culprit

    def _linger_s(self, first: FailureRow) -> float:
        """If nobody asked for the stall, the library's own timeout lines are the evidence."""
        scenario, deadlines = self._scenario, self._scenario.deadlines
        if deadlines.linger is not None:
            return deadlines.linger
        shortest_s = min(deadlines.step, deadlines.warmup, deadlines.startup)
        asked_for = any(
            isinstance(fault, Freeze | Hang | Delay | SmContention)
            and (fault.duration is None or fault.duration >= shortest_s)
            for fault in (scenario.faults[index] for index in self._record.fired)
        )
        return scenario.patience_s if first.kind == FailureKind.STALL and not asked_for else 0.0

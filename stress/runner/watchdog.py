"""The watchdog: follows the ranks until they end or something fails, and gathers the evidence."""

import dataclasses
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import first_cause, has_rechecked, own_errors
from stress.analysis.masks import unjustified_masks
from stress.analysis.pauses import longest_pause_s, lost_nodes, may_only_be_paused
from stress.errors import CannotStart
from stress.history.records import FailureRow
from stress.history.results.run import DeadlineInForce
from stress.kinds import FailureKind
from stress.markers import position as at
from stress.markers.position import Schedule, Stage
from stress.markers.status import RankStatus
from stress.runner.auto_deadline import AutoDeadline
from stress.runner.fault_scheduler import FaultScheduler
from stress.runner.recorder import Recorder
from stress.scenario.schema import Scenario
from stress.targets.reports import NodeReport

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

# After a first observation: how long every other agent needs to report, and the longest wait
# for the ranks to come to rest, in the steps and before them.
_REPORTS_S, _SETTLE_S, _SETTLE_AT_START_S = 0.35, 2.5, 15.0
# An agent answers four times a second. Between these two, it may be busy or gone.
_OVERDUE_S, _SILENT_S = 0.6, 2.0
_CPU_ELEMENT_S, _GPU_ELEMENT_S = 100e-9, 1e-9
_CALL_S = 2.0
# Blame for these does not ask which rank the others are waiting for.
_NEEDS_NO_ABSENCE = (
    FailureKind.PROCESS_DIED,
    FailureKind.WRONG_RESULT,
    FailureKind.DP_BATCH_MISMATCH,
)
# The exit codes of a rank that got the same request to end as the driver.
_ASKED_TO_END = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP)


class Watchdog:
    def __init__(
        self,
        scenario: Scenario,
        fleet: "Fleet",
        record: Recorder,
        faults: FaultScheduler,
        on_tick: Callable[[], None],
    ) -> None:
        """`on_tick` is called many times a second, and raises to end the watch."""
        self._scenario = scenario
        self._fleet = fleet
        self._record = record
        self._faults = faults
        self._on_tick = on_tick
        self._schedule = Schedule.of(scenario)
        self._first_statuses: tuple[RankStatus, ...] = ()
        self._first_deadline_s = scenario.deadlines.step_s
        self._auto = AutoDeadline(scenario, fleet.hosts) if scenario.deadlines.is_auto else None
        self._closest = 0.0
        self.in_force: DeadlineInForce | None = None
        self._answers = Counter[int]()
        self._steps_began_s: float | None = None
        self._end_is_set = scenario.workload.duration is None
        self._mourned: set[int] = set()
        # The ranks that the others may go on without, and those that have masked any other.
        self._lost: Collection[int] = ()
        self._maskers: set[int] = set()

    def until_the_end_or_a_failure(self) -> None:
        record = self._record
        while not record.observations and not all(status.done for status in record.statuses):
            self._tick()
            if not record.observations:
                self._hold_to_the_deadline()
        self._first_statuses = tuple(record.statuses)
        if positions := [status.position for status in record.statuses if not status.ended]:
            name, self._first_deadline_s = self._deadline(min(positions))
            if self.in_force is None or self.in_force.key != name:
                # The failure came with the same report as the news of its stage.
                self.in_force = DeadlineInForce(key=name, seconds=self._first_deadline_s)
        if self.in_force and record.observations and record.observations[0].source == "watchdog":
            # After any other failure, `auto` has not shown that a pause is more than a pause.
            self._first_deadline_s = self.in_force.seconds

    def settle(self) -> None:
        """Wait for what must follow a first observation before it can be read rightly."""
        began = time.monotonic()
        if self._record.observations[0].source in ("check", "markers"):
            # The ranks go on, and would push the calls around the failure out of the record.
            self._record.keep_last_calls()
        overdue = self._overdue_nodes()
        if self.hear_every_agent():
            # The ranks of a node that had paused have only now come to the failure.
            began = time.monotonic()
        self._first_statuses = tuple(
            now if self._scenario.topology.node_of(now.rank) in overdue else then
            for then, now in zip(self._first_statuses, self._record.statuses, strict=True)
        )
        while not self._is_settled(self.evidence(), time.monotonic() - began):
            self._tick()
        self._wait_out_paused_ranks()
        if self._overdue_nodes():
            self.hear_every_agent()
        if not self._scenario.survives:
            # In shrink mode the ranks go on, and their masks are judged at the end.
            self._note_masks(sound=self._sound_ranks())
        self._record.keep_last_calls()

    def hear_every_agent(self) -> bool:
        """Wait until each has answered again or its node is lost. Returns whether one was late."""
        before, late = self._answers.copy(), set[int]()
        while True:
            overdue = self._overdue_nodes()
            late |= overdue
            # A late answer may have been written before the pause, so the next one is needed too.
            unheard = {n for n in self._fleet.nodes if self._answers[n] - before[n] <= (n in late)}
            if overdue or self._fleet.lost:
                evidence = self.evidence()
                lost = lost_nodes(evidence, first_cause(evidence))
                unheard, late = unheard - lost, late - lost
            if not unheard:
                return bool(late)
            self._tick()

    def linger(self, seconds: float, lost: Collection[int]) -> None:
        """Wait for the library's own timeout to end the ranks that are not `lost`."""
        self._lost, end = lost, time.monotonic() + seconds
        while time.monotonic() < end and not all(s.ended for s in self._others()):
            self._tick()

    def until_survivors_end(self, lost: Collection[int]) -> None:
        """They stand still until the library has timed out and masked the ranks that are `lost`."""
        self._lost = lost
        # A library whose timeout is not known gets one more deadline after the loss was seen.
        since_s = 0.0 if self._scenario.patience_s else self._record.now_s()
        patience_s = max(self._scenario.patience_s, self._scenario.deadlines.linger or 0.0)
        while not all(status.ended for status in self._others()):
            self._tick(surviving=True)
            if self._note_a_stall(self._others(), patience_s, since_s):
                return

    def evidence(self) -> Evidence:
        fleet, record = self._fleet, self._record
        silence_s = {
            node: seconds
            for node, seconds in fleet.silence_s.items()
            if seconds > _SILENT_S and node not in fleet.lost
        }
        scenario, element_s = self._scenario, _GPU_ELEMENT_S if record.gpus else _CPU_ELEMENT_S
        return Evidence(
            tokens=() if scenario.workload.requests else tuple(scenario.tokens),
            token_s=element_s * scenario.model.hidden,
            schedule=self._schedule,
            ranks_per_node=self._scenario.topology.ranks_per_node,
            observations=tuple(record.observations),
            first_statuses=self._first_statuses or tuple(record.statuses),
            statuses=tuple(record.statuses),
            silent_nodes=frozenset({*silence_s, *fleet.lost}),
            silence_s=silence_s,
            deadline_s=self._first_deadline_s,
            gpus=record.gpus,
        )

    def _wait_out_paused_ranks(self) -> None:
        """A rank that happens to be stopped at the failure may go on, and is then no culprit."""
        evidence = self.evidence()
        first = first_cause(evidence)
        if first.kind in _NEEDS_NO_ABSENCE or first in own_errors(evidence):
            return
        end_s = time.monotonic() + longest_pause_s(evidence, first)
        while may_only_be_paused(self.evidence(), first) and time.monotonic() < end_s:
            self._tick()

    def _overdue_nodes(self) -> set[int]:
        silence_s = self._fleet.silence_s
        return {node for node in silence_s if silence_s[node] > _OVERDUE_S} - set(self._fleet.lost)

    def _others(self) -> list[RankStatus]:
        return [status for status in self._record.statuses if status.rank not in self._lost]

    def _sound_ranks(self) -> set[int]:
        """Those of which no agent has seen a death, an error, a stop or a missed deadline."""
        evidence = self.evidence()
        return {
            status.rank
            for status in evidence.statuses
            if not (status.raised or status.exit_code is not None or status.stopped)
            and status.idle_s < self._deadline(status.position)[1]
            and evidence.node_of(status.rank) not in evidence.silent_nodes
        }

    def _tick(self, surviving: bool = False) -> None:
        record = self._record
        reports = self._fleet.poll()
        self._answers.update(report.node for report in reports)
        # A signal to the whole process group also takes Ray down. That is no lost node.
        try:
            self._on_tick()
        except BaseException:
            # An agent sends each report once.
            ending = _ranks_were_signalled(reports)
            for report in reports:
                record.take(report, ending)
            raise
        for report in reports:
            record.take(report)
            if self._auto is not None:
                self._auto.take(report)
        self._note_masks()
        # Wrong data is a finding, whatever a rank says next.
        has_found = any(row.source in ("check", "markers") for row in record.observations)
        if record.cannot_start and not (self._first_statuses or has_found):
            raise CannotStart(record.cannot_start)
        for node in self._fleet.lost.keys() - self._mourned:
            self._mourned.add(node)
            message = f"the agent of node {node} died: {self._fleet.lost[node]}"
            ranks = [record.statuses[rank] for rank in self._scenario.topology.ranks_of(node)]
            self._observe(FailureKind.PROCESS_DIED, "heartbeat", message, ranks, node)
        # A fault that fired after a failure would only muddle its evidence.
        self._faults.tick(may_fire=surviving or not record.observations)
        self._end_on_time()

    def _note_masks(self, sound: Collection[int] = ()) -> None:
        record = self._record
        for row in unjustified_masks(self._scenario, record.statuses, self._lost, sound):
            if row.rank is not None and row.rank not in self._maskers:
                self._maskers.add(row.rank)
                since_s = record.now_s() - record.progress_s[row.rank]
                record.observe(dataclasses.replace(row, time_s=record.now_s()), since_s)

    def _hold_to_the_deadline(self) -> None:
        record = self._record
        unfinished = [status for status in record.statuses if not status.ended]
        if not unfinished:
            return
        name, deadline_s = self._deadline(min(status.position for status in unfinished))
        if self._auto is None or name != "step":
            self.in_force = DeadlineInForce(key=name, seconds=deadline_s)
            self._note_a_stall(unfinished)
            return
        still = self._auto.measure(unfinished, self._idle_s(unfinished), record.undone)
        self._closest = max(self._closest, still.share)
        self.in_force = DeadlineInForce(
            key=name,
            seconds=round(still.deadline_s, 3),
            auto=True,
            basis=still.basis,
            excused_s=round(still.excused_s, 3),
            closest=round(self._closest, 3),
        )
        if still.share >= 1:
            message = (
                f"no rank made progress for {still.idle_s:.1f} s "
                f"(deadlines.step is auto, and was {still.deadline_s:.3g} s)"
            )
            self._observe(FailureKind.STALL, "watchdog", message, unfinished)

    def _idle_s(self, statuses: list[RankStatus], since_s: float = 0.0) -> float:
        """Idle times come from the agents' own clocks, so a slow driver cannot make a stall."""
        node_of, silence_s = self._scenario.topology.node_of, self._fleet.silence_s
        # A report that is merely on its way says nothing yet.
        unheard_s = {node: s if s > 1.0 else 0.0 for node, s in silence_s.items()}
        idle_s = min(s.idle_s - s.blocked_s + unheard_s[node_of(s.rank)] for s in statuses)
        return min(idle_s, self._record.now_s() - max(since_s, self._faults.held_until_s))

    def _note_a_stall(
        self, statuses: list[RankStatus], extra_s: float = 0.0, since_s: float = 0.0
    ) -> bool:
        unfinished = [status for status in statuses if not status.ended]
        if not unfinished:
            return False
        idle_s = self._idle_s(unfinished, since_s)
        name, deadline_s = self._deadline(min(status.position for status in unfinished))
        if idle_s < deadline_s + extra_s:
            return False
        message = f"no rank made progress for {idle_s:.1f} s (deadlines.{name} is {deadline_s:g} s)"
        self._observe(FailureKind.STALL, "watchdog", message, unfinished)
        return True

    def _deadline(self, position: int) -> tuple[str, float]:
        """That of the stage which the slowest rank is in, or comes to next."""
        phase = self._schedule.place(position).phase
        name = {"init": "startup", "warmup": "warmup", "graph_capture": "warmup"}.get(phase, "step")
        return name, self._scenario.deadlines.seconds(name)

    def _observe(
        self,
        kind: FailureKind,
        source: str,
        message: str,
        ranks: list[RankStatus],
        node: int | None = None,
    ) -> None:
        record = self._record
        place = self._schedule.place(min(status.position for status in ranks))
        row = FailureRow(
            node=node,
            kind=kind,
            step=place.step,
            layer=place.layer,
            phase=place.phase,
            message=message,
            source=source,
            time_s=record.now_s(),
        )
        record.observe(row, record.now_s() - max(record.progress_s[s.rank] for s in ranks))

    def _is_settled(self, evidence: Evidence, waited_s: float) -> bool:
        first, statuses = first_cause(evidence), evidence.statuses
        if evidence.observations[0].source == "watchdog":
            # A kernel that fails may take longer to become an error than `auto` has waited.
            is_early = self._auto is not None and bool(evidence.gpus)
            return not is_early or waited_s > _SETTLE_S
        if waited_s < _REPORTS_S:
            return False
        if first.source == "markers" or first.kind == FailureKind.PROCESS_DIED:
            return True
        if first.kind == FailureKind.WRONG_RESULT:
            lost = lost_nodes(evidence, first)
            heard = all(
                s.ended or has_rechecked(s, first) or evidence.node_of(s.rank) in lost
                for s in statuses
            )
            return heard or waited_s > max(_SETTLE_S, self._scenario.deadlines.step_s)
        if all(status.ended for status in statuses):
            return True
        if first in own_errors(evidence):
            # The other ranks may be about to fail in the same way.
            early = first.step is None
            rest_s, limit_s = (2.0, _SETTLE_AT_START_S) if early else (0.5, _SETTLE_S)
            return waited_s > limit_s or all(self._rests(status, rest_s) for status in statuses)
        # Even a timeout can be an echo: a fault on a shared GPU makes the others' clocks jump.
        return waited_s > _SETTLE_S

    def _rests(self, status: RankStatus, rest_s: float) -> bool:
        in_a_call = self._schedule.waits(status.position) and status.position != at.pack(Stage.INIT)
        return status.ended or (in_a_call and status.idle_s > rest_s)

    def _end_on_time(self) -> None:
        """All ranks must end at one step, so they are held while the furthest is found."""
        if self._end_is_set:
            return
        record, fleet = self._record, self._fleet
        if self._steps_began_s is None:
            if all(status.started_steps for status in self._others()):
                self._steps_began_s = record.now_s()
        elif record.now_s() - self._steps_began_s >= (self._scenario.workload.duration or 0):
            # A node whose ranks are all lost may be frozen, and never answer.
            nodes = {self._scenario.topology.node_of(status.rank) for status in self._others()}
            started = fleet.call("ask", dict.fromkeys(nodes, ("hold",)), _CALL_S)
            if started and nodes <= {*started, *fleet.lost}:
                # A rank may have passed the gate just as it closed.
                last = max(started.values()) + 1
                fleet.call("ask", dict.fromkeys(nodes, ("end_at", last)), _CALL_S)
                self._end_is_set = True


def _ranks_were_signalled(reports: list[NodeReport]) -> bool:
    """A scheduler may signal every process of a job. The ranks' ends are then no failure."""
    return any(
        part.status.exit_code in _ASKED_TO_END
        or any(row.message == "KeyboardInterrupt" for row in part.observations)
        for report in reports
        for part in report.ranks
    )

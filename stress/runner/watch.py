"""The watchdog: follows the ranks until they end or something fails, and gathers the evidence."""

import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from stress.analysis.blame import has_rechecked
from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import first_cause, own_errors
from stress.errors import CannotStart
from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.markers import position as at
from stress.markers.position import Schedule, Stage
from stress.markers.status import RankStatus
from stress.runner.conductor import Conductor
from stress.runner.record import Recorder
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

# After a first observation: how long every other agent needs to report, and the longest wait
# for the ranks to come to rest, in the steps and before them.
_REPORTS_S, _SETTLE_S, _SETTLE_AT_START_S = 0.35, 2.5, 15.0
# An agent answers four times a second. Between these two, it may be busy or gone.
_OVERDUE_S, _SILENT_S = 0.6, 2.0
_CPU_ELEMENT_S, _GPU_ELEMENT_S = 100e-9, 1e-9
_CALL_S = 2.0


class Watch:
    def __init__(
        self,
        scenario: Scenario,
        fleet: "Fleet",
        record: Recorder,
        conductor: Conductor,
        on_tick: Callable[[], None],
    ) -> None:
        """`on_tick` is called many times a second, and raises to end the watch."""
        self._scenario = scenario
        self._fleet = fleet
        self._record = record
        self._conductor = conductor
        self._on_tick = on_tick
        self._schedule = Schedule.of(scenario)
        self._first_statuses: tuple[RankStatus, ...] = ()
        self._steps_began_s: float | None = None
        self._end_is_set = scenario.workload.duration is None
        self._mourned: set[int] = set()

    def until_the_end_or_a_failure(self) -> None:
        record = self._record
        while not record.observations and not all(status.done for status in record.statuses):
            self._tick()
            self._note_a_stall(record.statuses)
        self._first_statuses = tuple(record.statuses)

    def settle(self) -> None:
        """Wait for what must follow a first observation before it can be read rightly."""
        began = time.monotonic()
        if self._record.observations[0].source in ("check", "markers"):
            # The ranks go on, and would push the calls around the failure out of the record.
            self._record.keep_last_calls()
        while not self._is_settled(self.evidence(), time.monotonic() - began):
            self._tick()
        self._record.keep_last_calls()

    def linger(self, seconds: float, lost: Collection[int]) -> None:
        """Wait for the library's own timeout to end the ranks that are not `lost`."""
        end = time.monotonic() + seconds
        while time.monotonic() < end and not all(s.ended for s in self._others(lost)):
            self._tick()

    def until_survivors_end(self, lost: Collection[int]) -> None:
        """They stand still until the library has timed out and masked the ranks that are `lost`."""
        while not all(status.ended for status in self._others(lost)):
            self._tick(surviving=True)
            if self._note_a_stall(self._others(lost), self._scenario.patience_s):
                return

    def evidence(self) -> Evidence:
        fleet, record = self._fleet, self._record
        silent = {node for node, seconds in fleet.silence_s.items() if seconds > _SILENT_S}
        scenario, element_s = self._scenario, _GPU_ELEMENT_S if record.gpus else _CPU_ELEMENT_S
        return Evidence(
            tokens=() if scenario.workload.requests else tuple(scenario.tokens),
            token_s=element_s * scenario.model.hidden,
            schedule=self._schedule,
            ranks_per_node=self._scenario.topology.ranks_per_node,
            observations=tuple(record.observations),
            first_statuses=self._first_statuses or tuple(record.statuses),
            statuses=tuple(record.statuses),
            silent_nodes=frozenset(silent | set(fleet.lost)),
            gpus=record.gpus,
        )

    def _others(self, lost: Collection[int]) -> list[RankStatus]:
        return [status for status in self._record.statuses if status.rank not in lost]

    def _tick(self, surviving: bool = False) -> None:
        record = self._record
        reports = self._fleet.poll()
        # A signal to the whole process group also takes Ray down. That is no lost node.
        self._on_tick()
        for report in reports:
            record.take(report)
        if record.cannot_start and not self._first_statuses:
            raise CannotStart(record.cannot_start)
        for node in self._fleet.lost.keys() - self._mourned:
            self._mourned.add(node)
            message = f"the agent of node {node} died: {self._fleet.lost[node]}"
            ranks = [record.statuses[rank] for rank in self._scenario.topology.ranks_of(node)]
            self._observe(FailureKind.PROCESS_DIED, "heartbeat", message, ranks, node)
        # A fault that fired after a failure would only muddle its evidence.
        self._conductor.tick(may_fire=surviving or not record.observations)
        self._end_on_time()

    def _note_a_stall(self, statuses: list[RankStatus], extra_s: float = 0.0) -> bool:
        """Idle times come from the agents' own clocks, so a slow driver cannot make a stall."""
        unfinished = [status for status in statuses if not status.ended]
        if not unfinished or (self._record.observations and not extra_s):
            return False
        node_of, silence_s = self._scenario.topology.node_of, self._fleet.silence_s
        # A report that is merely on its way says nothing yet.
        unheard_s = {node: s if s > 1.0 else 0.0 for node, s in silence_s.items()}
        idle_s = min(status.idle_s + unheard_s[node_of(status.rank)] for status in unfinished)
        idle_s = min(idle_s, self._record.now_s() - self._conductor.held_until_s)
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
        return name, getattr(self._scenario.deadlines, name)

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
        unheard_s = [s for n, s in self._fleet.silence_s.items() if n not in self._fleet.lost]
        if waited_s < _SETTLE_S and any(_OVERDUE_S < s <= _SILENT_S for s in unheard_s):
            return False
        if evidence.observations[0].source == "watchdog":
            return True
        if waited_s < _REPORTS_S:
            return False
        if first.source == "markers" or first.kind == FailureKind.PROCESS_DIED:
            return True
        if first.kind == FailureKind.WRONG_RESULT:
            heard = all(s.ended or has_rechecked(s, first) for s in statuses)
            return heard or waited_s > max(_SETTLE_S, self._scenario.deadlines.step)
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
            if all(status.started_steps for status in record.statuses):
                self._steps_began_s = record.now_s()
        elif record.now_s() - self._steps_began_s >= (self._scenario.workload.duration or 0):
            started = fleet.call_all("hold", timeout_s=_CALL_S)
            if len(started) == len(fleet.nodes) - len(fleet.lost) and started:
                # A rank may have passed the gate just as it closed.
                fleet.call_all("end_at", max(started.values()) + 1, timeout_s=_CALL_S)
                self._end_is_set = True

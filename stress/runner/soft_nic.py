"""The driver's side of the soft NIC: it watches it, arms its faults and stores its counters."""

import dataclasses
import time
from typing import TYPE_CHECKING, Any

import yaml

from stress.analysis.evidence import Blame, Evidence
from stress.analysis.fabric import is_a_timeout, nic_had_paused
from stress.errors import CannotStart
from stress.faults.actions.process import FaultUpdate
from stress.history.records import FailureRow, QueueRow
from stress.history.writer import HistoryWriter
from stress.kinds import FailureKind
from stress.markers.position import Schedule
from stress.runner.recorder import Recorder
from stress.scenario.schema import Scenario
from stress.softnic.counters import Counters
from stress.softnic.process import Question, Status

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

SCHEDULE_NAME = "rdma_schedule.yaml"
_ASK_EVERY_S, _ANSWER_S, _HURRIED_ANSWER_S = 0.25, 3.0, 0.3
# While the driver recovers from kernels that trapped, no process can use the GPU.
_RECOVERY_S = 15.0


class NicFailed(Exception):
    """The soft NIC is part of the testbed, so this says nothing of ranks, links or library."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"the soft NIC failed: {problem}")


class SoftNic:
    def __init__(
        self, scenario: Scenario, fleet: "Fleet", record: Recorder, history: HistoryWriter
    ) -> None:
        self._scenario = scenario
        self._fleet = fleet
        self._record = record
        self._history = history
        self._pending: dict[Any, int] = {}
        self._asked_s = 0.0
        self._is_silent = False
        self._malformed: set[str] = set()
        self.status = Status()
        # As they were last read.
        self.counters: Counters | None = None

    @property
    def doubt(self) -> str | None:
        """Why a clean run would prove less than it was asked to."""
        if self.counters is None:
            return "the soft NIC's counters could not be read"
        if self._scenario.rdma_schedule != "prompt" and not self.status.num_holds:
            return "rdma_schedule never kept a request waiting"
        return None

    def tick(self) -> None:
        """Never waits. Raises `NicFailed`, unless the run had failed before the NIC did."""
        for status in self._fleet.collect(self._pending).values():
            self._take(status)
        if self.status.problem is not None:
            if not self._record.observations:
                raise NicFailed(self.status.problem)
        elif not self._pending and time.monotonic() - self._asked_s >= _ASK_EVERY_S:
            self._asked_s, self._pending = time.monotonic(), self._fleet.ask_nic(Question())

    def arm(self, fault: int) -> bool:
        return self._ask(Question(arm=(fault,))) is not None

    def rule_out(self, evidence: Evidence, first: FailureRow, culprit: Blame) -> None:
        """Raises if the soft NIC, and not what is under test, may be the cause of this failure."""
        fills_memory = any(fault.fills_gpu_memory for fault in self._scenario.faults)
        if first.kind == FailureKind.OUT_OF_MEMORY and first.step is None and not fills_memory:
            ranks = self._scenario.topology.ranks
            raise CannotStart(f"the GPU has too little memory for {ranks} ranks: {first.message}")
        if evidence.silent_nodes or not is_a_timeout(evidence, first):
            return
        is_witnessed = any(evidence.statuses[rank].stopped for rank in culprit.ranks)
        if self._is_silent and not is_witnessed:
            raise NicFailed(self.status.problem or "it does not answer")
        if nic_had_paused(evidence, first) and not is_witnessed:
            raise NicFailed("its process stood still while the ranks waited")

    def read(self, hurried: bool = False) -> Counters | None:
        """None if the NIC does not answer, or the ranks have not opened their queue pairs."""
        question, record = Question(with_counters=True), self._record
        # A NIC that has been given up on is not waited for again.
        end_s = time.monotonic() + (0.0 if hurried or self._is_silent else _RECOVERY_S)
        status = self._ask(question, _HURRIED_ANSWER_S if hurried else _ANSWER_S)
        while status is None and self._may_answer and time.monotonic() < end_s:
            status = self._ask(question)
        self._is_silent = status is None
        if status is None or status.counters is None:
            return None
        failed_s = record.observations[0].time_s if record.observations else None
        after_s = 0.0 if failed_s is None else record.now_s() - failed_s
        self.counters = dataclasses.replace(status.counters, after_failure_s=after_s)
        return self.counters

    def store(self) -> dict[str, Any]:
        """Writes the `queues` table and the holds that acted. Returns the verdict's `soft_nic`."""
        queues = (self.counters and self.counters.queues) or ()
        rows = [
            QueueRow(
                src_rank=queue.source,
                dst_rank=queue.target,
                qp=queue.qp,
                sent=queue.sent,
                received=queue.received,
                sent_bytes=queue.sent_bytes,
                waiting=queue.waiting,
                blocked_s=queue.blocked.seconds,
                altered=queue.altered,
            )
            for queue in queues
        ]
        self._history.replace(QueueRow, rows)
        if self.status.holds:
            holds = [
                hold.model_dump(mode="json", exclude_defaults=True) for hold in self.status.holds
            ]
            text = yaml.safe_dump(
                {"rdma_schedule": holds}, sort_keys=False, default_flow_style=None
            )
            self._history.put(SCHEDULE_NAME, text)
        return {
            "holds": self.status.num_holds,
            "passes": self.status.passes,
            "requests": sum(queue.sent for queue in queues),
            "sent_bytes": sum(queue.sent_bytes for queue in queues),
            "lost_requests": sum(queue.sent - queue.received for queue in queues),
            "altered_queues": sum(queue.altered for queue in queues),
        }

    @property
    def _may_answer(self) -> bool:
        """It is a child of node 0's agent, and dies or freezes along with it."""
        fleet = self._fleet
        is_heard = 0 not in fleet.lost and fleet.silence_s[0] < _ANSWER_S / 2
        return self.status.problem is None and is_heard

    def _ask(self, question: Question, timeout_s: float = _ANSWER_S) -> Status | None:
        status: Status | None = self._fleet.call("ask", {0: ["ask_nic", question]}, timeout_s).get(
            0
        )
        self._take(status)
        return status if status is None or status.problem is None else None

    def _take(self, status: Status | None) -> None:
        if status is None or self.status.problem is not None:
            return
        if status.problem is not None:
            self.status = dataclasses.replace(self.status, problem=status.problem)
        elif status.passes >= self.status.passes:
            self.status = dataclasses.replace(status, holds=status.holds or self.status.holds)
        for sender, message in status.malformed:
            if message not in self._malformed:
                self._malformed.add(message)
                self._observe(sender, message)

    def _observe(self, sender: int, message: str) -> None:
        record = self._record
        place = Schedule.of(self._scenario).place(record.statuses[sender].position)
        row = FailureRow(
            kind=FailureKind.NETWORK_ERROR,
            step=place.step,
            layer=place.layer,
            phase=place.phase,
            message=f"the soft NIC refused a request: {message}",
            source="nic",
            time_s=record.now_s(),
            senders=[sender],
        )
        record.observe(row, record.now_s() - record.progress_s[sender])


class SoftNicFault:
    """The `ActiveFault` that the soft NIC applies."""

    def __init__(self, nic: SoftNic, index: int) -> None:
        self._nic, self._index = nic, index
        self._updates: list[FaultUpdate] = []
        self._in_force = False

    def start(self) -> None:
        self._in_force = self._nic.arm(self._index)
        failed = [FaultUpdate("failed", "the soft NIC did not answer"), FaultUpdate("undone")]
        self._updates += [FaultUpdate("fired")] if self._in_force else failed

    def updates(self) -> list[FaultUpdate]:
        if self._index in self._nic.status.over:
            self.end()
        updates, self._updates = self._updates, []
        return updates

    def end(self) -> None:
        """It ends with the NIC's process at the latest."""
        if self._in_force:
            self._in_force = False
            if self._index not in self._nic.status.acted:
                self._updates.append(FaultUpdate("failed", "no request of the run met it"))
            self._updates.append(FaultUpdate("undone"))

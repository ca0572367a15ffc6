"""The driver's view of a server that it has started: its ranks, its processes and its log."""

import io
import re
import signal
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stress.analysis.server_evidence import AuditedCall, EngineMarkers, ServerProcess
from stress.errors import CannotStart
from stress.faults.actions.process import FaultUpdate
from stress.history.records import FailureRow
from stress.kinds import FailureKind, Phase
from stress.runner.recorder import Recorder
from stress.runner.server.layout import Layout
from stress.targets.reports import NodeReport
from stress.targets.server_reports import ServerStatus

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet
    from stress.triage.diagnose.findings import Diagnosis

_CALL_S = 5.0
# An agent answers four times a second.
_SILENT_S = 2.0
_STACKS_S = 0.2
_KEPT_CHUNKS = 4096
_AN_ERROR = re.compile(r"error|exception|not found|denied", re.IGNORECASE)
_MAX_MESSAGE = 500


@dataclass(frozen=True)
class _Output:
    time_s: float
    text: str


class ServerNodes:
    def __init__(self, fleet: "Fleet", record: Recorder, on_tick: Callable[[], None]) -> None:
        self.fleet, self._record, self._on_tick = fleet, record, on_tick
        # None until the server has answered. What ends before that is no failure of the run.
        self.layout: Layout | None = None
        self.statuses = [ServerStatus() for _ in fleet.nodes]
        self.fault_updates: defaultdict[int, list[FaultUpdate]] = defaultdict(list)
        self._output = [deque[_Output](maxlen=_KEPT_CHUNKS) for _ in fleet.nodes]
        self._asked_stacks: dict[Any, int] | None = None
        self._mourned: set[tuple[int, int | str]] = set()

    def poll(self) -> None:
        reports = self.fleet.poll()
        try:
            # A signal to the whole job also takes Ray down. That is no lost node.
            self._on_tick()
        finally:
            for report in reports:
                self.take(report)
        if self._record.cannot_start:
            raise CannotStart(self._record.cannot_start)
        if self.layout is not None:
            self._note_deaths()

    def take(self, report: NodeReport) -> None:
        self._record.take(report)
        if (status := report.server) is None:
            return
        self.statuses[report.node] = status
        for time_s, text in status.output:
            self._output[report.node].append(_Output(time_s, text))
            self._record.log(f"node-{report.node}", text)
        for index, update in status.faults:
            self.fault_updates[index].append(update)

    def ask(self, method: str, *arguments: Any) -> dict[int, Any]:
        """Call a method of the target on each node that answers."""
        nodes = [node for node in self.fleet.nodes if node not in self.silent_nodes]
        return self.fleet.call("ask", dict.fromkeys(nodes, (method, *arguments)), _CALL_S)

    @property
    def silent_nodes(self) -> frozenset[int]:
        silent = (node for node, seconds in self.fleet.silence_s.items() if seconds > _SILENT_S)
        return frozenset({*silent, *self.fleet.lost})

    @property
    def exit_codes(self) -> list[int | None]:
        return [status.exit_code for status in self.statuses]

    def processes(self) -> tuple[ServerProcess, ...]:
        ranks = self.layout.ranks_of if self.layout else {}
        return tuple(
            ServerProcess(
                title=one.title,
                node=node,
                ranks=ranks.get((node, pid), ()),
                stopped_s=one.stopped_s,
                died_s=one.died_s,
            )
            for node, status in enumerate(self.statuses)
            for pid, one in status.processes.items()
        )

    def markers(self) -> list[EngineMarkers | None]:
        """By rank."""
        ranks = self.layout.ranks if self.layout else ()
        statuses = (self.statuses[rank.node].processes.get(rank.pid) for rank in ranks)
        return [status.markers if status else None for status in statuses]

    def end_audit(self) -> list[tuple[AuditedCall, ...]]:
        """By rank."""
        audits, ranks = self.ask("end_audit"), self.layout.ranks if self.layout else ()
        return [audits.get(rank.node, {}).get(rank.pid, ()) for rank in ranks]

    def ask_for_stacks(self) -> None:
        """Have them taken in the background, unless that has begun."""
        if self._asked_stacks is None:
            heard = set(self.fleet.nodes) - self.silent_nodes
            calls = {node: ("stacks", f"node {node}", _STACKS_S) for node in heard}
            self._asked_stacks = self.fleet.ask_target(calls)

    def forget_stacks(self) -> None:
        self._asked_stacks = None

    def stacks(self) -> str:
        self.ask_for_stacks()
        texts: dict[int, str] = {}
        end_s = self._record.now_s() + _CALL_S
        while self._asked_stacks and self._record.now_s() < end_s:
            texts |= self.fleet.collect(self._asked_stacks, wait=True)
        return "".join(texts[node] for node in sorted(texts))

    def forget_output(self) -> None:
        """A healthy start prints errors too, which must not pass for a later failure's cause."""
        for output in self._output:
            output.clear()

    def triage(self, until_s: float) -> "Diagnosis":
        from stress.triage.diagnose.diagnosis import triage

        return triage([io.StringIO(self._text(node, until_s)) for node in self.fleet.nodes])

    def first_error(self, node: int) -> str:
        """Why a server did not come up, in its own words."""
        if failure := self.triage(self._record.now_s()).failure:
            return failure.message[:_MAX_MESSAGE]
        lines = list(filter(str.strip, self._text(node, self._record.now_s()).splitlines()))
        errors = filter(_AN_ERROR.search, reversed(lines))
        return next(errors, lines[-1] if lines else "it printed nothing").strip()[:_MAX_MESSAGE]

    def _text(self, node: int, until_s: float) -> str:
        return "".join(one.text for one in self._output[node] if one.time_s <= until_s)

    def _note_deaths(self) -> None:
        for node, why in self.fleet.lost.items():
            message = f"the agent of node {node} died: {why}"
            self._mourn((node, "agent"), "heartbeat", message, self._record.now_s())
        for node, status in enumerate(self.statuses):
            for pid, one in status.processes.items():
                if one.died_s is not None:
                    self._mourn((node, pid), "exit", f"{one.title} (pid {pid}) ended", one.died_s)
            if status.exit_code is not None and status.exited_s is not None:
                message = f"the command of node {node} {ended_with(status.exit_code)}"
                self._mourn((node, "command"), "exit", message, status.exited_s)

    def _mourn(self, who: tuple[int, int | str], source: str, message: str, time_s: float) -> None:
        if who not in self._mourned:
            self._mourned.add(who)
            row = FailureRow(
                node=who[0],
                kind=FailureKind.PROCESS_DIED,
                phase=Phase.UNKNOWN,
                message=message,
                source=source,
                time_s=time_s,
            )
            self._record.observe(row, self._record.now_s() - time_s)


def ended_with(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was ended: {signal.strsignal(-code)}"

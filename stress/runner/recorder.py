"""Everything that the agents have reported so far, on its way into the history."""

import dataclasses
import time
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stress.analysis.evidence import Evidence
from stress.analysis.speed import Speed
from stress.analysis.stored_evidence import EVIDENCE_NAME, dump_evidence
from stress.history.records import FailureRow, FaultRow, PhaseRow, RankRow, Record
from stress.history.writer import HistoryWriter
from stress.markers.status import RankStatus
from stress.runner.traffic import Traffic
from stress.scenario.schema import Scenario
from stress.targets.reports import NodeReport, RankReport
from stress.targets.synthetic.logs import Log
from stress.targets.synthetic.timeline import clock_of, detail_rows

# The `ranks` table holds whole environments, so large runs rewrite it less often.
_RANKS_PER_SECOND = 32


class Recorder:
    def __init__(self, scenario: Scenario, history: HistoryWriter, origin_ns: int) -> None:
        self._history = history
        self.origin_ns = origin_ns
        self.fit(scenario)
        self.observations: list[FailureRow] = []
        self._detected_after_s: list[float] = []
        self.fired: set[int] = set()
        self.undone: set[int] = set()
        # A sentence for each fault that could not be undone.
        self.stuck_faults: list[str] = []
        self._fault_events: list[FaultRow] = []
        self.traffic = Traffic(scenario, history)
        # Each node's NVLink domain.
        self.domains = [str(domain) for domain in scenario.topology.domains]
        self.speed = Speed(scenario)
        self.cannot_start: str | None = None
        self.abandoned = False
        self._logs: defaultdict[str, Log] = defaultdict(Log)
        self._unsaved_logs = {f"rank-{one.rank}" for one in self.statuses if not scenario.server}
        self._recent: dict[int, NDArray[np.int64]] = {}
        self._keeps_recent = True
        self._reported_s: dict[int, float] = {}
        self._ranks_saved_s = -np.inf
        self._failures: tuple[int, FailureRow | None] = (0, None)

    def fit(self, scenario: Scenario) -> None:
        """Make room for its ranks. A server's are known only once it is up."""
        self._scenario = scenario
        ranks = range(scenario.topology.ranks)
        self.statuses = [RankStatus(rank) for rank in ranks]
        # When each rank last made progress.
        self.progress_s = [0.0 for _ in ranks]
        self.facts: list[dict[str, Any]] = [{} for _ in ranks]

    def now_s(self) -> float:
        return (time.monotonic_ns() - self.origin_ns) / 1e9

    @property
    def gpus(self) -> dict[int, str]:
        return {rank: f["gpu_uuid"] for rank, f in enumerate(self.facts) if f.get("gpu_uuid")}

    @property
    def shares_gpus(self) -> bool:
        gpus = self.gpus
        return len(set(gpus.values())) < len(gpus)

    def take(self, report: NodeReport, ending: bool = False) -> None:
        """With `ending`, ranks are being killed, and only wrong data is still evidence."""
        self.cannot_start = self.cannot_start or report.cannot_start
        self.abandoned |= report.abandoned
        is_latest = report.time_s >= self._reported_s.get(report.node, 0.0)
        if is_latest:
            self._reported_s[report.node] = report.time_s
        for part in report.ranks:
            if is_latest:
                self._update(part, report.time_s)
            self._keep(part, ending)

    def observe(self, row: FailureRow, detected_after_s: float) -> None:
        self.observations.append(row)
        self._detected_after_s.append(max(0.0, detected_after_s))

    def detection_s(self, row: FailureRow) -> float:
        """How long after its observer's last progress the driver had this observation."""
        pairs = zip(self.observations, self._detected_after_s, strict=True)
        return next(seconds for seen, seconds in pairs if seen is row)

    def append(self, rows: list[Record]) -> None:
        self._history.append(row for row in rows if not isinstance(row, FaultRow))
        for row in rows:
            if isinstance(row, PhaseRow):
                self.speed.add(row)
        if events := [row for row in rows if isinstance(row, FaultRow)]:
            self._keep_fault_events([*self._fault_events, *events])

    def log(self, name: str, text: str) -> None:
        self._logs[name].add(text)
        self._unsaved_logs.add(name)

    def retract_firing(self, fault: int) -> None:
        """A fault that was applied and turns out to have done nothing has not fired."""
        events = self._fault_events
        self._keep_fault_events([r for r in events if (r.fault, r.event) != (fault, "fired")])

    def keep_evidence(self, evidence: Evidence) -> None:
        self._history.put(EVIDENCE_NAME, dump_evidence(evidence))

    def keep_last_calls(self) -> None:
        """Write each rank's latest calls in full. Only the first request counts."""
        for rank, spans in self._recent.items():
            clock = clock_of("gpu_uuid" in self.facts[rank])
            self._history.append(detail_rows(rank, "last", spans, clock))
        self._recent, self._keeps_recent = {}, False

    def save(self, first: FailureRow | None, final: bool) -> None:
        """Queue the tables that are rewritten, and the logs."""
        for name in self._unsaved_logs:
            self._history.put(f"logs/{name}.log", str(self._logs[name]))
        self._unsaved_logs = set()
        if self._failures != (len(self.observations), first):
            self._failures = (len(self.observations), first)
            rows = [dataclasses.replace(row, first=row is first) for row in self.observations]
            self._history.replace(FailureRow, sorted(rows, key=lambda row: not row.first))
        if final or self.now_s() - self._ranks_saved_s >= len(self.statuses) / _RANKS_PER_SECOND:
            self._ranks_saved_s = self.now_s()
            self._history.replace(RankRow, [self._rank_row(status) for status in self.statuses])

    def _keep_fault_events(self, events: list[FaultRow]) -> None:
        self._fault_events = events
        self.fired = {row.fault for row in events if row.event == "fired"}
        self.undone = {row.fault for row in events if row.event == "undone"}
        self._history.replace(FaultRow, events)

    def _update(self, part: RankReport, time_s: float) -> None:
        rank = part.status.rank
        self.statuses[rank] = part.status
        self.progress_s[rank] = time_s - part.status.idle_s
        if part.recent is not None and self._keeps_recent:
            self._recent[rank] = part.recent

    def _keep(self, part: RankReport, ending: bool) -> None:
        rank = part.status.rank
        self.facts[rank] |= part.facts
        self.append(part.rows)
        if part.arrivals is not None:
            self.traffic.add(rank, part.arrivals, self.domains)
        if part.output:
            self.log(f"rank-{rank}", part.output)
        for row in part.observations:
            if not ending or row.source in ("check", "markers"):
                since_s = min(self.progress_s[rank], row.time_s or 0.0)
                self.observe(row, self.now_s() - since_s)

    def _rank_row(self, status: RankStatus) -> RankRow:
        node, local_rank = divmod(status.rank, self._scenario.topology.ranks_per_node)
        return RankRow(
            rank=status.rank,
            node=node,
            local_rank=local_rank,
            nvlink_domain=self.domains[node],
            steps_completed=status.steps,
            checked_batches=status.checked_batches,
            marker_overruns=status.overruns,
            exit_code=status.exit_code,
            **self.facts[status.rank],
        )

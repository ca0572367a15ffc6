"""After a server's first sign of trouble: names the culprit, then sees how the server copes."""

import math
from collections.abc import Callable

from stress.analysis.conclusion import conclude
from stress.analysis.evidence import Blame, Evidence, NetworkPath
from stress.analysis.server.blame import is_frozen
from stress.analysis.server.coping import health_wrong_s
from stress.analysis.server_evidence import AuditedCall, ServerEvidence, ServerRank
from stress.history.records import FailureRow
from stress.history.results.server import Coping
from stress.kinds import Ending, FailureKind, Phase
from stress.markers.position import Schedule
from stress.markers.status import RankStatus
from stress.runner.link_probe import LinkProbe
from stress.runner.server.canaries import Canaries
from stress.runner.server.faults import TimedFaults
from stress.runner.server.startup import KnownServer
from stress.runner.server.watch import Watch
from stress.scenario.schema import Scenario

# For every agent to report what it has seen. After an error, the death behind it may come later.
_REPORTS_S, _DEATH_S = 0.35, 1.5
_OVERDUE_S = 0.6
_LINGER_S = 2.0
# A server's helpers take a moment to follow it, and its next canary need not come at once.
_EXIT_S, _RETRY_S = 2.0, 0.25
_ABANDON_S = 5.0


def audit(watch: Watch, canaries: Canaries) -> list[tuple[AuditedCall, ...]]:
    """One prompt's way through each rank, on a server that is otherwise idle."""
    assert watch.nodes is not None
    watch.nodes.ask("begin_audit")
    canaries.send_audited()
    watch.for_at_most(watch.deadline_s, lambda: watch.book.is_idle)
    return watch.nodes.end_audit()


class ServerInvestigation:
    def __init__(
        self, scenario: Scenario, watch: Watch, known: KnownServer, on_tick: Callable[[], None]
    ) -> None:
        self._scenario, self._watch, self._known = scenario, watch, known
        self._record, self._book, self._nodes = watch.record, watch.book, watch.nodes
        self._on_tick = on_tick
        seen = self._record.observations[0]
        # When the server last served rightly.
        self._since_s = self._record.now_s() - self._record.detection_s(seen)
        if seen.source != "check" and self._book.unserved_since_s is not None:
            self._since_s = min(self._since_s, self._book.unserved_since_s)
        self._audit: list[tuple[AuditedCall, ...]] = []
        self._stacks = ""
        self._was_told_to_stop = False
        self._lost_a_peer: tuple[int, ...] = ()
        self._paths: tuple[NetworkPath, ...] = ()
        self._log_suspects: tuple[int, ...] = ()
        self.first: FailureRow | None = None
        self.culprit: Blame | None = None
        self.named_after_s: float | None = None
        self.coping: Coping | None = None

    def name_the_culprit(self, canaries: Canaries | None, faults: TimedFaults | None) -> None:
        seen, nodes = self._record.observations[0], self._nodes
        if faults is not None:
            faults.count_packets()
        if nodes is not None and seen.source == "check":
            self._audit_again(canaries)
        elif nodes is not None:
            if seen.source == "request":
                self._watch.for_at_most(_DEATH_S, self._a_process_has_died)
            if seen.source != "watchdog":
                self._watch.for_at_most(_REPORTS_S)
            if not self._has_no_pause():
                self._watch.for_at_most(self._watch.deadline_s + _DEATH_S, self._has_no_pause)
                nodes.forget_stacks()
            self._examine()
        self.conclude()
        if nodes is not None and seen.source in ("watchdog", "check"):
            # What the log says of these is only a consequence, and naming need not wait for it.
            self._read_the_log()

    def conclude(self) -> None:
        """From what has been gathered, which in a run that was cut short may be little."""
        evidence = self._evidence()
        conclusion = conclude(evidence)
        self._record.keep_evidence(evidence)
        self._record.observations[conclusion.index] = self.first = conclusion.first
        self.culprit = conclusion.culprit
        self.named_after_s = round(self._record.now_s() - self._since_s, 3)

    def watch_it_cope(self, canaries: Canaries | None, faults: TimedFaults | None) -> None:
        """The faults and the load go on for a while. Then both end, and the server may recover."""
        scenario, watch, nodes = self._scenario, self._watch, self._nodes
        linger_s = _LINGER_S if scenario.deadlines.linger is None else scenario.deadlines.linger
        bounds = scenario.expect.server
        if bounds is not None and bounds.health_wrong is not None:
            # A bound that the watch could not have reached would hold by itself.
            linger_s = max(linger_s, self._since_s + bounds.health_wrong + 1 - self._record.now_s())
        watch.for_at_most(linger_s)
        if nodes is not None and self._a_process_has_died() and not nodes.silent_nodes:
            watch.for_at_most(watch.deadline_s, lambda: None not in nodes.exit_codes)
        leftovers, end_s = self._leftovers(), self._record.now_s()
        self._end_the_load(Ending.HUNG if self._book.waited_s >= _LINGER_S else Ending.STOPPED)
        endings = self._book.all_endings.copy()
        exit_codes = nodes.exit_codes if nodes else []
        if faults is not None:
            faults.end()
        self.coping = Coping(
            watched_s=round(end_s - self._since_s, 3),
            health_wrong_s=round(health_wrong_s(self._book.health, *self._outage(end_s)), 3),
            hung_requests=endings[Ending.HUNG],
            silent_failures=sum(n for ending, n in endings.items() if ending.is_silent_failure),
            exit_codes=exit_codes,
            leftovers=leftovers,
            recovery_s=self._recover(canaries),
        )

    def _a_process_has_died(self) -> bool:
        return any(row.source in ("exit", "heartbeat") for row in self._record.observations)

    def _has_no_pause(self) -> bool:
        """Whatever is stopped or silent must go on again, or stay so for the whole deadline."""
        assert self._nodes is not None
        fleet, deadline_s = self._nodes.fleet, self._watch.deadline_s
        silences_s = (
            seconds for node, seconds in fleet.silence_s.items() if node not in fleet.lost
        )
        stopped = (one for one in self._nodes.processes() if one.stopped_s and not one.died_s)
        has_late_agent = any(_OVERDUE_S < seconds < deadline_s for seconds in silences_s)
        return not has_late_agent and all(is_frozen(one, deadline_s) for one in stopped)

    def _outage(self, end_s: float) -> tuple[float, float]:
        """A server that gave wrong answers was serving all the while, and no better for it."""
        if self._record.observations[0].source == "check":
            return self._since_s, end_s
        resumed_s = self._book.first_success_after(self._since_s + _REPORTS_S)
        return self._since_s, min(end_s, resumed_s)

    def _examine(self) -> None:
        nodes = self._nodes
        assert nodes is not None
        if not nodes.silent_nodes:
            probe = LinkProbe(self._scenario, nodes.fleet, self._record, self._on_tick)
            self._paths = probe.paths({})
        if self._record.observations[0].source != "watchdog":
            self._read_the_log()
        self._stacks = "" if self._a_process_has_died() else nodes.stacks()
        self._watch.tick()
        if self._stacks:
            self._record.log("stacks", self._stacks)

    def _read_the_log(self) -> None:
        """Only as far as the first death, after which every process has something to say."""
        assert self._nodes is not None
        deaths = (one.died_s for one in self._nodes.processes() if one.died_s is not None)
        until_s = min(deaths, default=math.inf)
        diagnosis = self._nodes.triage(until_s)
        if math.isfinite(until_s):
            later = self._nodes.triage(until_s + _REPORTS_S).evidence
            broken = {one.rank for one in later if one.kind is FailureKind.NETWORK_ERROR}
            self._lost_a_peer = tuple(sorted(rank for rank in broken if rank is not None))
        self._was_told_to_stop = any(one.signature == "asked_to_stop" for one in diagnosis.evidence)
        if (failure := diagnosis.failure) is None:
            return
        ranks = (rank for one in diagnosis.suspects if one.kind == "rank" for rank in one.ranks)
        self._log_suspects = tuple(sorted(set(ranks)))
        row = FailureRow(
            rank=failure.rank,
            kind=failure.kind,
            phase=failure.phase or Phase.UNKNOWN,
            message=failure.message,
            source="log",
            time_s=min(until_s, self._record.now_s()),
        )
        self._record.observe(row, (self._record.observations[0].time_s or 0.0) - self._since_s)

    def _audit_again(self, canaries: Canaries | None) -> None:
        if canaries is not None and self._known.audits:
            self._end_the_load(Ending.STOPPED)
            self._watch.for_at_most(self._watch.deadline_s, self._watch.is_at_rest)
            self._audit = audit(self._watch, canaries)

    def _end_the_load(self, ending: Ending) -> None:
        self._watch.duties.clear()
        self._book.abandon(ending)
        self._watch.for_at_most(_ABANDON_S, lambda: self._book.is_idle)

    def _leftovers(self) -> list[str]:
        nodes = self._nodes
        if nodes is None or all(code is None for code in nodes.exit_codes):
            return []
        if any(nodes.ask("leftovers").values()):
            self._watch.for_at_most(_EXIT_S)
        left = nodes.ask("leftovers")
        return [f"node {node}: {one}" for node in sorted(left) for one in left[node]]

    def _recover(self, canaries: Canaries | None) -> float | None:
        nodes, bounds, began_s = self._nodes, self._scenario.expect.server, self._record.now_s()
        end_s = began_s + max(self._scenario.deadlines.step_s, (bounds and bounds.recovery) or 0.0)
        if canaries is None or canaries.reference is None or canaries.reference.flaw:
            return None
        while self._record.now_s() < end_s:
            if nodes is not None and (nodes.exit_codes[0] is not None or nodes.fleet.lost):
                break
            if canaries.are_all_right(end_s - self._record.now_s()):
                return round(self._record.now_s() - began_s, 3)
            self._watch.for_at_most(_RETRY_S)
        self._end_the_load(Ending.HUNG)
        return None

    def _evidence(self) -> Evidence:
        nodes, known, topology = self._nodes, self._known, self._scenario.topology
        placed = known.layout.ranks if nodes and known.layout else []
        markers = nodes.markers() if nodes and known.markers_are_level else [None] * len(placed)
        audits = [*known.audits, self._audit] if self._audit else []
        server = ServerEvidence(
            ranks=tuple(
                ServerRank(
                    dp_rank=one.dp_rank,
                    on_gpu=one.on_gpu,
                    markers=markers[rank],
                    audits=tuple(by_rank[rank] for by_rank in audits),
                )
                for rank, one in enumerate(placed)
            ),
            processes=nodes.processes() if nodes else (),
            long_prompts=self._book.long_prompts,
            stood_still=min(self._book.waited_s, 2 * self._watch.still_s) >= self._watch.deadline_s,
            stacks=self._stacks,
            log_suspects=self._log_suspects,
            lost_a_peer=self._lost_a_peer,
            was_told_to_stop=self._was_told_to_stop,
            longest_wait_s=self._book.longest_wait_s,
            clock_error_s=2 * max(e for _, e in nodes.fleet.offsets_ns) / 1e9
            if nodes and nodes.fleet.hosts > 1
            else 0.0,
        )
        statuses = tuple(map(RankStatus, range(topology.ranks)))
        return Evidence(
            schedule=Schedule.of(self._scenario),
            ranks_per_node=topology.ranks_per_node,
            observations=tuple(self._record.observations),
            first_statuses=statuses,
            statuses=statuses,
            silent_nodes=nodes.silent_nodes if nodes else frozenset(),
            silence_s={n: s for n, s in nodes.fleet.silence_s.items() if n not in nodes.fleet.lost}
            if nodes
            else {},
            deadline_s=self._watch.deadline_s,
            paths=self._paths,
            server=server,
        )

"""One run of a real server: start it, learn its answers, load it, and examine what fails."""

import contextlib
from collections.abc import Iterator

from stress.analysis.injection import is_injected
from stress.analysis.server.coping import health_down_s, unmet_bounds
from stress.analysis.server.markers import are_level
from stress.analysis.verdict import RunFacts, ServerFacts, Transport
from stress.analysis.wording import counted
from stress.errors import CannotStart
from stress.history.records import FailureRow
from stress.history.results.server import ServerResult
from stress.kinds import Ending, FailureKind, Outcome
from stress.runner.hardware import Hardware
from stress.runner.lifecycle import HURRIED_STOP_S, STOP_S, CannotGoOn, Run
from stress.runner.options import RUNNING
from stress.runner.server.canaries import Canaries
from stress.runner.server.faults import TimedFaults
from stress.runner.server.investigation import ServerInvestigation, audit
from stress.runner.server.layout import Layout
from stress.runner.server.load import Load
from stress.runner.server.nodes import ServerNodes
from stress.runner.server.requests import RequestBook
from stress.runner.server.startup import KnownServer, Startup, find_server, start_server
from stress.runner.server.summary import add_requests, clean_run_warnings, doubts, load_warnings
from stress.runner.server.watch import Failed, Watch
from stress.scenario.server import Server

_LAST_REPLIES_S = 0.3


class ServerRun(Run):
    _known: KnownServer | None = None
    _nodes: ServerNodes | None = None
    _watch: Watch | None = None
    _canaries: Canaries | None = None
    _faults: TimedFaults | None = None
    _investigation: ServerInvestigation | None = None
    _is_reused = False
    _ready_s: float | None = None

    @property
    def _server(self) -> Server:
        assert self._scenario.server is not None
        return self._scenario.server

    def _follow(self) -> None:
        watch, known = self._bring_up()
        try:
            self._canaries = canaries = Canaries(watch, self._dp_size, known.reference)
            self._faults = faults = TimedFaults(self._scenario, watch, self._options.allow_commands)
            if known.reference is None:
                self._learn(watch, known, canaries)
            self._load(watch, canaries, faults)
        except Failed:
            self._activity = "gathering evidence"
            self._investigation = found = ServerInvestigation(
                self._scenario, watch, known, self._tick
            )
            with _once_begun():
                found.name_the_culprit(self._canaries, self._faults)
                self._activity = "watching how the server copes"
                found.watch_it_cope(self._canaries, self._faults)

    def _bring_up(self) -> tuple[Watch, KnownServer]:
        scenario, server, record = self._scenario, self._server, self._record
        if server.url is None:
            fleet = self._place()
            self._activity = "starting the server"
            self._known = known = start_server(scenario, fleet, record.origin_ns, self._tick)
            self._nodes = ServerNodes(fleet, record, self._tick)
        else:
            self._activity = "waiting for the server"
            self._known = known = find_server(server, self._cluster, self._options.keeps_server)
        self._is_reused = known.reference is not None
        startup = Startup(scenario, record, self._nodes)
        known.url = known.url or startup.find_url(server)
        book = RequestBook(server.engine, known.url, record)
        self._watch = watch = Watch(scenario.deadlines, record, book, self._nodes, self._tick)
        while book.identity is None:
            watch.tick()
            startup.check(book.problem)
        if self._nodes is not None:
            found = {} if known.layout else self._nodes.ask("find_ranks")
            known.layout = known.layout or Layout.of(found, scenario.topology.nodes)
            self._adopt(known.layout, self._nodes, book.identity.version)
        wanted = scenario.workload.requests and scenario.workload.requests.dp_ranks
        if self._dp_size is not None and max(wanted or [0]) >= self._dp_size:
            raise CannotStart(f"the server has only {counted(self._dp_size, 'DP rank')} to pin to")
        self._ready_s = round(record.now_s(), 3)
        return watch, known

    def _adopt(self, layout: Layout, nodes: ServerNodes, version: str | None) -> None:
        """From here on, the scenario has as many ranks as the server."""
        topology, record = self._scenario.topology, self._record
        size = len(layout.ranks) // topology.nodes
        if self._scenario.knows_ranks and size != topology.ranks_per_node:
            raise CannotStart(
                f"topology.ranks_per_node is {topology.ranks_per_node}, and the server has {size}"
            )
        found = topology.model_copy(update={"ranks_per_node": size})
        self._scenario = self._scenario.model_copy(update={"topology": found})
        record.fit(self._scenario)
        for facts, rank in zip(record.facts, layout.ranks, strict=True):
            versions = {self._server.engine: version or "unknown"}
            facts |= {"pid": rank.pid, "env": rank.env, "versions": versions}
        self._hardware = Hardware(self._scenario, record, self._about.warnings)
        self._hardware.begin(nodes.fleet, self._tick)
        nodes.layout = layout

    def _learn(self, watch: Watch, known: KnownServer, canaries: Canaries) -> None:
        self._activity = "measuring the server's own noise"
        if self._nodes is not None:
            self._nodes.forget_output()
        canaries.calibrate()
        if self._nodes is not None and self._server.plugin:
            for _ in range(2):
                watch.for_at_most(self._scenario.deadlines.step_s, watch.is_at_rest)
                known.markers_are_level = are_level(self._nodes.markers())
                known.audits.append(audit(watch, canaries))
            if None in self._nodes.markers():
                raise CannotStart("the plugin saw no call on some ranks, so vLLM did not load it")
        known.reference = canaries.reference

    def _load(self, watch: Watch, canaries: Canaries, faults: TimedFaults) -> None:
        self._activity, watch.stage, watch.book.longest_wait_s = RUNNING, "step", 0.0
        requests, every_s = self._scenario.workload.requests, self._server.canary_every
        assert requests is not None
        with _once_begun():
            load = Load(self._scenario, watch)
            watch.duties += [
                load.feed,
                lambda: faults.tick(load.elapsed_s),
                lambda: canaries.ride_along(every_s, requests.dp_ranks),
            ]
            watch.until(lambda: load.is_over and watch.book.is_idle and faults.have_all_begun)
            self._activity, fired = "checking every rank", None
            # Ranks that a fault has put out of step may deadlock only as they come to rest.
            while fired != self._record.fired:
                fired = self._record.fired
                watch.for_at_most(watch.deadline_s, watch.is_at_rest)
                canaries.check_every_rank()
            faults.count_packets()

    def _stop(self, hurried: bool) -> None:
        watch, nodes = self._watch, self._nodes
        if self._record.observations and watch is not None and self._known is not None:
            # A run that was cut short still says what it had seen.
            found = self._investigation or ServerInvestigation(
                self._scenario, watch, self._known, self._tick
            )
            self._investigation = found
            if found.first is None and not (hurried and self._may_be_an_echo):
                found.conclude()
        if self._faults is not None:
            self._faults.end(hurried)
        if watch is not None:
            with contextlib.suppress(CannotStart):
                watch.book.abandon(Ending.STOPPED)
                watch.book.listen(0.0 if watch.book.is_idle else _LAST_REPLIES_S)
            watch.book.close()
        if self._fleet is None:
            return
        if nodes is not None and self._options.keeps_server and self._is_sound:
            nodes.ask("keep")
            self._fleet.kept = self._known
        for report in self._fleet.stop(False, HURRIED_STOP_S if hurried else STOP_S):
            if nodes is not None:
                nodes.take(report)

    def _gather(self, hurried: bool) -> None:
        warnings = self._about.warnings
        if self._watch is not None:
            warnings += load_warnings(self._scenario, self._watch.book)
            if self._outcome is Outcome.CLEAN and not self._record.observations:
                warnings += clean_run_warnings(self._scenario, self._watch.book)
        if self._known and self._known.audits and not self._known.markers_are_level:
            warnings.append("the ranks do not count their calls alike, so markers were not used")
        if self._faults is not None:
            warnings += self._faults.problems
            self._cut_short = self._cut_short or next(iter(self._faults.problems), None)

    def _progress(self) -> tuple[str, int]:
        return self._activity, self._watch.book.endings.total() if self._watch else 0

    @property
    def _dp_size(self) -> int | None:
        layout = self._known and self._known.layout
        return layout.dp_size if layout else self._server.dp_size

    @property
    def _may_be_an_echo(self) -> bool:
        """A scheduler that stops a job may signal the server's processes too."""
        return self._record.observations[0].source in ("exit", "heartbeat", "request")

    @property
    def _is_sound(self) -> bool:
        """Whether it has failed only as a fault made it, and has answered rightly since."""
        if self._outcome is not Outcome.CLEAN or self._nodes is None or self._nodes.silent_nodes:
            return False
        if (found := self._investigation) is None:
            return not any(fault.spoils_data for fault in self._scenario.faults)
        kinds = {row.kind for row in self._record.observations}
        has_recovered = found.coping is not None and found.coping.recovery_s is not None
        is_out_of_step = any(getattr(one, "skips_call", False) for one in self._scenario.faults)
        is_whole = FailureKind.PROCESS_DIED not in kinds and not is_out_of_step
        return has_recovered and is_whole and self._is_injected

    @property
    def _is_injected(self) -> bool:
        first = self._investigation.first if self._investigation else None
        waited_s = self._record.detection_s(first) if first else 0.0
        return is_injected(self._scenario, self._record.fired, first, waited_s)

    def _facts(self, outcome: Outcome, cut_short: str | None) -> RunFacts:
        server, found = self._server_facts(), self._investigation
        if self._ready_s is None or outcome is Outcome.NOT_STARTED:
            return RunFacts(outcome=outcome, cut_short=cut_short, server=server)
        layout = self._known.layout if self._known else None
        return RunFacts(
            outcome=Outcome.FAILED if found and found.first else outcome,
            cut_short=cut_short,
            failure=found.first if found else None,
            culprit=found.culprit if found else None,
            wrong_data=self._wrong_answer_beside(found.first) if found and found.first else None,
            fired=frozenset(self._record.fired),
            injected=self._is_injected,
            hosts=self._fleet.hosts if self._fleet else None,
            gpus=sum(rank.on_gpu for rank in layout.ranks) if layout else None,
            transport=Transport(name="unknown"),
            server=server,
        )

    def _wrong_answer_beside(self, first: FailureRow) -> FailureRow | None:
        """A server that has lost a rank may fail its requests, but may not answer them wrongly."""
        faults = (self._scenario.faults[index] for index in self._record.fired)
        if first.kind == FailureKind.WRONG_RESULT or any(fault.spoils_data for fault in faults):
            return None
        return next((row for row in self._record.observations if row.source == "check"), None)

    def _server_facts(self) -> ServerFacts:
        found, bounds = self._investigation, self._scenario.expect.server
        result = ServerResult(
            engine=self._server.engine,
            url=self._known.url if self._known else None,
            started=self._server.url is None,
            reused=self._is_reused,
            plugin=self._server.plugin,
            ready_s=self._ready_s,
            dp_size=self._dp_size,
            canaries=self._canaries.totals() if self._canaries else None,
            coping=found.coping if found else None,
            named_after_s=found.named_after_s if found else None,
        )
        if self._watch is None:
            return ServerFacts(result)
        add_requests(result, self._watch.book)
        unmet: list[str] = []
        if bounds and found and found.first and found.coping:
            unmet += unmet_bounds(
                bounds, found.coping, found.first.kind == FailureKind.PROCESS_DIED
            )
        elif bounds and bounds.health_wrong is not None and not (found or self._record.fired):
            down_s = health_down_s(self._watch.book.health) if self._watch.book.is_closed else 0.0
            if down_s > bounds.health_wrong:
                unmet.append(f"health_wrong is {bounds.health_wrong:g} s, and was {down_s:.1f} s")
        in_doubt = doubts(self._scenario, self._watch.book, self._canaries)
        return ServerFacts(result, tuple(in_doubt), tuple(unmet))


@contextlib.contextmanager
def _once_begun() -> Iterator[None]:
    """What would have kept the run from starting now only cuts it short."""
    try:
        yield
    except CannotStart as error:
        raise CannotGoOn(str(error)) from None

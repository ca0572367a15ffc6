"""`isolate`: runs the search's trials on a cluster, a round at a time, and keeps its record."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, replace

from stress.analysis.rdma_findings import FabricReport, report_on
from stress.campaign.folder import CampaignFolder
from stress.campaign.isolate.backend import choose_workload
from stress.campaign.isolate.conclusion import HostFinding, conclude
from stress.campaign.isolate.search import Group, GroupTrial, search
from stress.campaign.isolate.workload import WARM_GLOO_STARTUP_S, on_hosts, own_workload
from stress.errors import BadInput, CannotStart
from stress.history.reader import ISOLATE_NAME
from stress.history.records import FORMAT
from stress.history.results.isolate import IsolateFinding, IsolateResult, IsolateTrial
from stress.history.results.run import RunResult
from stress.kinds import Verdict
from stress.launch.cluster import Cluster
from stress.launch.hosts import Host, dead_hosts, live_hosts, named, workers
from stress.launch.pool import BorrowedCluster, Pool
from stress.runner.interrupt import Interrupt, Interrupted
from stress.runner.rdma_hosts import probe_hosts
from stress.runner.run import Options, run_scenario
from stress.scenario.schema import Scenario

# On how many hosts a back end is tried, so that one broken host does not rule it out.
_SAMPLE_HOSTS = 3


@dataclass(frozen=True, kw_only=True)
class IsolatePlan:
    # None: isolate's own workload, with `overrides`.
    scenario: Scenario | None = None
    overrides: tuple[str, ...] = ()
    hosts: Sequence[str] | None = None
    slow_factor: float = 2.0
    max_rounds: int | None = None
    parallel: int = 16


def isolate(
    plan: IsolatePlan,
    options: Options,
    cluster: Cluster,
    interrupt: Interrupt,
    say: Callable[[str], None],
) -> IsolateResult:
    """Find the hosts and links to drain. `say` is given a line for each trial and warning."""
    scenario = plan.scenario or own_workload(0, plan.overrides)
    if cluster.embedded:
        raise CannotStart(
            "isolate compares the hosts of a cluster, and there is no --address or RAY_ADDRESS. "
            "To try it here: epstress lab --nodes 4 -- epstress isolate"
        )
    with interrupt.at_once():
        cluster.connect()
    chosen = plan.hosts or scenario.topology.hosts
    hosts = _hosts(chosen, scenario)
    dead = {} if chosen else dead_hosts(scenario.topology.labels)
    if plan.scenario is None:
        scenario = own_workload(_usual_gpus(hosts), plan.overrides)
    names = [host.name for host in hosts]
    for size in (1, 2):
        on_hosts(scenario, names[:size])
    return _Isolation(plan, scenario, options, cluster, interrupt, say).run(hosts, dead)


def _usual_gpus(hosts: Sequence[Host]) -> int:
    """A host with fewer GPUs than most cannot start, and is reported as untested."""
    return sorted(host.gpus for host in hosts)[len(hosts) // 2]


def _hosts(names: Sequence[str] | None, scenario: Scenario) -> list[Host]:
    if names:
        return named(names, live_hosts())
    labels = scenario.topology.labels
    hosts = [h for h in workers(live_hosts()) if labels.items() <= h.labels.items()]
    if not hosts:
        raise CannotStart(f"no host has the labels {labels}")
    return hosts


class _Isolation:
    def __init__(
        self,
        plan: IsolatePlan,
        scenario: Scenario,
        options: Options,
        cluster: Cluster,
        interrupt: Interrupt,
        say: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._scenario = scenario
        self._backend_reason = "it is the scenario's" if plan.scenario else None
        self._fabric: FabricReport | None = None
        self._address = cluster.address
        self._interrupt = interrupt
        self._say = say
        self._folder = CampaignFolder(options, "isolate", ISOLATE_NAME)
        labels = {**options.labels, "isolate": self._folder.run_id}
        self._options = replace(options, out=self._folder.as_out, labels=labels)
        self._pool = Pool()
        # Only the main thread may handle signals, so the trials' threads are told through this.
        self._relay = Interrupt()
        self._numbers = itertools.count()
        self._kubernetes_nodes: dict[str, str | None] = {}
        left_out = "the scenario's faults are left out" if scenario.faults else None
        self._warnings = list(filter(None, (self._folder.warning, left_out)))

    def run(self, alive: list[Host], dead: dict[str, str]) -> IsolateResult:
        plan, finished = self._plan, False
        live = [host.name for host in alive]
        hosts = [*live, *dead]
        trials = [GroupTrial((host,), None, reason=why) for host, why in dead.items()]
        self._folder.save(self._result(hosts, trials, finished))
        for warning in self._warnings:
            self._say(f"warning: {warning}")
        try:
            with contextlib.suppress(Interrupted):
                if plan.scenario is None:
                    self._choose_backend(alive)
                self._probe(alive)
                for trial in search(live, self._round, plan.slow_factor, plan.max_rounds):
                    trials.append(trial)
                    self._say(_line(trial))
                    self._folder.try_to_save(self._result(hosts, trials, finished))
                finished = True
        finally:
            self._pool.release()
        result = self._result(hosts, trials, finished)
        self._folder.try_to_save(result)
        return result

    def _choose_backend(self, hosts: Sequence[Host]) -> None:
        gpus = _usual_gpus(hosts)
        sample = [(host.name,) for host in hosts if host.gpus >= gpus][:_SAMPLE_HOSTS]

        def try_alone(scenario: Scenario) -> list[GroupTrial]:
            self._scenario = scenario
            return self._round(sample)

        self._scenario, self._backend_reason = choose_workload(
            gpus, self._plan.overrides, try_alone
        )
        self._say(f"back end {self._scenario.backend}: {self._backend_reason}")

    def _probe(self, hosts: Sequence[Host]) -> None:
        """Before the trials, while the links are idle."""
        survey = probe_hosts(hosts, self._interrupt.check, self._scenario, self._plan.max_rounds)
        if survey is not None:
            self._fabric = report_on(survey, [host.name for host in hosts])
            self._warnings += self._fabric.gaps
            for line in (self._fabric.summary, *(f"warning: {gap}" for gap in self._fabric.gaps)):
                self._say(line)

    def _round(self, groups: Sequence[Group]) -> list[GroupTrial]:
        self._interrupt.check()
        with ThreadPoolExecutor(self._plan.parallel) as threads:
            futures = [threads.submit(self._try, next(self._numbers), group) for group in groups]
            while wait(futures, 0.05).not_done:
                self._relay.reason = self._interrupt.reason
        # A signal to the whole job also kills agents, which is nothing against their hosts.
        self._interrupt.check()
        return [future.result() for future in futures]

    def _try(self, number: int, hosts: Group) -> GroupTrial:
        self._relay.check()
        scenario = on_hosts(self._scenario, hosts, self._startup_s(hosts))
        slug = re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(host[-40:] for host in hosts))
        options = replace(self._options, run_id=f"{number:04d}-{slug}")
        try:
            with BorrowedCluster(self._pool, self._address) as loan:
                result = RunResult.model_validate(
                    run_scenario(scenario, options, loan, self._relay)
                )
        except BadInput as error:
            # The store may be away for a moment. The search tries this group again.
            return GroupTrial(hosts, None, reason=str(error))
        for host, place in zip(hosts, result.placement, strict=False):
            self._kubernetes_nodes[host] = place.kubernetes_node
        passed = {Verdict.PASS: True, Verdict.FAIL: False}.get(result.verdict)
        step_s = 1 / result.speed.steps_per_s if passed and result.speed else None
        return GroupTrial(hosts, passed, step_s, link_of(result), _reason(result), result.path)

    def _startup_s(self, hosts: Group) -> float | None:
        own = self._plan.scenario is None and self._scenario.backend_info.uses_tcp
        chosen = any(override.startswith("deadlines") for override in self._plan.overrides)
        warm = len(hosts) > 1 and self._pool.is_warm(hosts)
        return WARM_GLOO_STARTUP_S if own and warm and not chosen else None

    def _result(self, hosts: list[str], trials: list[GroupTrial], finished: bool) -> IsolateResult:
        probed = self._fabric.findings if self._fabric else ()
        conclusion = conclude(hosts, trials, self._plan.slow_factor, finished, probed)

        def located(finding: HostFinding) -> IsolateFinding:
            return IsolateFinding(
                kind=finding.kind,
                nodes=[hosts.index(host) for host in finding.hosts],
                hosts=list(finding.hosts),
                kubernetes_nodes=[self._kubernetes_nodes.get(host) for host in finding.hosts],
                reason=finding.reason,
            )

        return IsolateResult(
            format=FORMAT,
            run_id=self._folder.run_id,
            path=self._folder.location,
            verdict=conclusion.verdict,
            reason=conclusion.reason,
            finished=finished,
            # Its trials have no faults.
            injected=False,
            backend=self._scenario.backend,
            backend_reason=self._backend_reason,
            rdma_probe=self._fabric.summary if self._fabric else None,
            hosts=hosts,
            drain=[located(finding) for finding in conclusion.drain],
            suspects=[located(finding) for finding in conclusion.suspects],
            untested=[located(finding) for finding in conclusion.untested],
            pairs_tested=conclusion.pairs_tested,
            pairs_possible=conclusion.pairs_possible,
            warnings=list(self._warnings),
            trials=[IsolateTrial(**asdict(trial)) for trial in trials],
        )


def link_of(result: RunResult) -> str:
    """What joins a trial's ranks. Every node is given an NVLink domain, even one with no GPU."""
    placement = result.placement
    if result.gpus > 1 and len({place.nvlink_domain for place in placement}) == 1:
        return "nvlink"
    return "local" if len(placement) == 1 else "network"


def _reason(result: RunResult) -> str:
    """Leaves out rank and node numbers, which count within the trial and not the cluster."""
    failure = result.failure
    return f"{failure.kind} in {failure.phase}" if failure else result.reason


def _line(trial: GroupTrial) -> str:
    outcome = {True: "clean", False: "failed", None: "no result"}[trial.passed]
    detail = f"{trial.step_s * 1e3:,.1f} ms a step" if trial.step_s else trial.reason
    again = f" (try {trial.attempt + 1})" if trial.attempt else ""
    return f"{' + '.join(trial.hosts)}{again}: {outcome}, {detail}"

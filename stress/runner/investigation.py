"""Follows a run from its first step to a first cause and a culprit, if it has any."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from stress.analysis.conclusion import conclude, links_may_tell
from stress.analysis.evidence import Blame, Evidence
from stress.analysis.links import NETWORK_KINDS, bad_paths
from stress.analysis.load import find_loaded
from stress.analysis.stragglers import STRETCH, find_stragglers
from stress.analysis.waits import counted_waits, rates_in_use, slow_in_wait_matrix
from stress.errors import CannotStart
from stress.history.records import FailureRow
from stress.history.results.run import DeadlineInForce
from stress.kinds import CulpritKind, FailureKind
from stress.runner.fault_scheduler import FaultScheduler
from stress.runner.link_probe import LinkProbe
from stress.runner.recorder import Recorder
from stress.runner.soft_nic import NicFailed, SoftNic
from stress.runner.watchdog import Watchdog
from stress.scenario.schema import Scenario
from stress.softnic.counters import Counters

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

_THAWED_STOP_S = 2.0


class Investigation:
    def __init__(
        self,
        scenario: Scenario,
        fleet: "Fleet",
        record: Recorder,
        nic: SoftNic | None,
        on_tick: Callable[[], None],
        allow_commands: bool = False,
    ) -> None:
        self._scenario = scenario
        self._fleet = fleet
        self._record = record
        self._nic = nic
        self._allow_commands = allow_commands
        self._faults = FaultScheduler(scenario, fleet, record)
        self._watchdog = Watchdog(scenario, fleet, record, self._faults, on_tick)
        self._probe = LinkProbe(scenario, fleet, record, on_tick)
        self._followed = self._nic_failed = False
        # Why a clean run's ranks could not be compared.
        self._unjudged: str | None = None
        self._before_stop: Evidence | None = None
        self.first: FailureRow | None = None
        self.culprit: Blame | None = None
        # With a soft NIC: whom the evidence of a real cluster would have named.
        self.culprit_without_queues: Blame | None = None
        self.stragglers: tuple[int, ...] = ()
        self.slow_links: tuple[tuple[int, int], ...] = ()
        self.slow_evidence: tuple[str, ...] = ()
        # The ranks that their own requests made slow, each with its evidence.
        self.loaded: dict[int, str] = {}
        # In shrink mode, the ranks that the others were to go on without.
        self.lost: tuple[int, ...] | None = None
        # What it is waiting for, if not for the next step.
        self.activity: str | None = None

    @property
    def warnings(self) -> list[str]:
        wanted = self._unjudged and self._scenario.expect.stragglers is not None
        unjudged = [f"stragglers could not be looked for: {self._unjudged}"] if wanted else []
        return [*self._faults.problems, *unjudged]

    @property
    def deadline(self) -> DeadlineInForce | None:
        return self._watchdog.in_force

    @property
    def doubt(self) -> str | None:
        """Why the run cannot pass, whatever its ranks did."""
        of_the_nic = self._nic.doubt if self._nic is not None and self.first is None else None
        return next(iter(self.warnings), of_the_nic)

    def follow(self) -> None:
        try:
            self._faults.arm(self._nic, self._allow_commands)
            self._watchdog.until_the_end_or_a_failure()
            if self._record.observations:
                self._investigate()
            else:
                self._look_for_slowness()
        except CannotStart:
            self._faults.end()
            raise
        except NicFailed:
            self._nic_failed = True
            self.first = self.culprit = self.culprit_without_queues = None
            raise
        self._followed = True

    def _investigate(self) -> None:
        watchdog = self._watchdog
        self.activity = "gathering evidence"
        watchdog.settle()
        evidence = watchdog.evidence()
        if self._nic is not None:
            evidence = dataclasses.replace(evidence, nic=self._nic.read() or Counters())
        first, culprit = self._conclude(evidence)
        if self._nic is not None:
            self._nic.rule_out(evidence, first, culprit)
        if links_may_tell(evidence, culprit) and first.kind in NETWORK_KINDS:
            evidence = self._examine_links(evidence)
            self._conclude(evidence)
        is_a_loss = first.kind in (FailureKind.PROCESS_DIED, FailureKind.STALL)
        if self._scenario.survives and is_a_loss and culprit.ranks:
            self.activity = f"{first.kind}: waiting for the others to go on"
            watchdog.until_survivors_end(culprit.ranks)
            self.lost = culprit.ranks
        elif seconds := self._linger_s(first):
            self.activity = f"{first.kind}: up to {seconds:g} s for the library's own timeout"
            # The ranks at a link's ends are alive, and have the most to say.
            watchdog.linger(seconds, () if culprit.kind is CulpritKind.LINK else culprit.ranks)
        if later := tuple(self._record.observations[len(evidence.observations) :]):
            self._conclude(dataclasses.replace(evidence, later_observations=later))

    def _examine_links(self, evidence: Evidence) -> Evidence:
        """The faults are still in force, and the ranks still wait."""
        scenario = self._scenario
        self.activity = "probing the links"
        self._faults.count_packets()
        # The most that one call can send from node to node, over the time that it was given.
        rows = max(scenario.tokens) * scenario.topology.ranks_per_node**2
        waited_s = max(1.0, *(status.idle_s for status in evidence.first_statuses))
        bytes_per_s = rows * max(scenario.row_bytes) / waited_s
        needed = dict.fromkeys(itertools.permutations(range(evidence.nodes), 2), bytes_per_s)
        accounts, paths = self._probe.accounts(), self._probe.paths(needed)
        if self._probe.missed_an_agent:
            self._watchdog.hear_every_agent()
            if not self._watchdog.evidence().silent_nodes:
                self._probe.missed_an_agent = False
                accounts, paths = self._probe.accounts(), self._probe.paths(needed)
        waits = counted_waits(accounts)
        rdma = self._probe.rdma(self._watchdog.hear_every_agent)
        return dataclasses.replace(
            evidence, needed_bytes_per_s=bytes_per_s, counted_waits=waits, paths=paths, rdma=rdma
        )

    def _look_for_slowness(self) -> None:
        scenario = self._scenario
        nodes, steps = scenario.topology.nodes, self._record.statuses[0].steps
        self._faults.count_packets()
        accounts = [account for _, account in sorted(self._probe.accounts().items())]
        if len(accounts) < scenario.topology.ranks:
            self._unjudged = "an agent did not answer"
        elif self._record.shares_gpus:
            self._unjudged = "ranks that share a GPU are all late, each in its turn"
        if self._unjudged:
            return
        late = find_stragglers([account.pace for account in accounts], scenario.tokens)
        checked_steps = -(-steps // scenario.workload.check_every)
        if checked_steps < STRETCH:
            self._unjudged = f"that takes {STRETCH} checked steps"
        needed = rates_in_use(accounts, nodes, scenario.row_bytes, checked_steps)
        slow = [*bad_paths(self._probe.paths(needed), needed).values()]
        slow += slow_in_wait_matrix(accounts, nodes, steps)
        self.stragglers = tuple(late)
        if scenario.workload.requests is not None:
            loaded = find_loaded([account.pace for account in accounts])
            self.loaded = {rank: said for rank, said in loaded.items() if rank not in late}
        self.slow_links = tuple(sorted({finding.link for finding in slow}))
        self.slow_evidence = (*late.values(), *(finding.reason for finding in slow))

    def before_stop(self) -> None:
        """Called however `follow` ended, while the ranks are still there."""
        if self._followed:
            self._faults.count_packets()
        self._before_stop = self._watchdog.evidence()
        if self._nic is not None:
            counters = self._nic.read(hurried=not self._followed) or Counters()
            self._before_stop = dataclasses.replace(self._before_stop, nic=counters)

    def after_stop(self) -> None:
        """The run may have been cut short before the evidence was in, or wrong data came last."""
        # Not before: ranks that a healed fault let go on would add steps to a run that has failed.
        self._faults.end(hurried=not self._followed)
        if self._followed:
            self._stop_thawed_nodes()
        observations = tuple(self._record.observations)
        if self.first is None and observations and self._before_stop and not self._nic_failed:
            self._conclude(dataclasses.replace(self._before_stop, observations=observations))

    def _stop_thawed_nodes(self) -> None:
        """They could not be stopped with the others, and hold the last of their ranks' logs."""
        faults = (self._scenario.faults[index] for index in self._record.fired)
        frozen = {fault.frozen_node for fault in faults}
        if self._before_stop is None or not frozen & self._before_stop.silent_nodes:
            return
        reports = self._fleet.call_all("stop", True, _THAWED_STOP_S, timeout_s=_THAWED_STOP_S + 1)
        for report in reports.values():
            self._record.take(report, ending=True)
        self._fleet.reusable = len(reports) == len(self._fleet.nodes)

    def _conclude(self, evidence: Evidence) -> tuple[FailureRow, Blame]:
        """Each call replaces the last one's answer, and the evidence that is stored with it."""
        conclusion = conclude(evidence)
        self._record.keep_evidence(evidence)
        self._record.observations[conclusion.index] = self.first = conclusion.first
        self.culprit = conclusion.culprit
        self.culprit_without_queues = conclusion.culprit_without_queues
        return conclusion.first, conclusion.culprit

    def _linger_s(self, first: FailureRow) -> float:
        """If nobody asked for the stall, the library's own timeout lines are the evidence."""
        scenario, deadlines = self._scenario, self._scenario.deadlines
        if deadlines.linger is not None:
            return deadlines.linger
        shortest_s = min(deadlines.step_s, deadlines.warmup, deadlines.startup)
        asked_for = any(
            fault.stall_s >= shortest_s
            for fault in (scenario.faults[index] for index in self._record.fired)
        )
        return scenario.patience_s if first.kind == FailureKind.STALL and not asked_for else 0.0

"""One run of the synthetic ranks."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stress.analysis.injection import is_injected
from stress.analysis.survival import survival_problem
from stress.analysis.transport import soft_transport, transport_of
from stress.analysis.verdict import RunFacts
from stress.analysis.wrong_data import wrong_data_beside
from stress.errors import BadInput, CannotStart
from stress.fields.steps import START_PHASES
from stress.history.records import FailureRow
from stress.kinds import Outcome
from stress.markers.position import Schedule
from stress.runner.investigation import Investigation
from stress.runner.lifecycle import HURRIED_STOP_S, STOP_S, CannotGoOn, Run
from stress.runner.options import RUNNING
from stress.runner.rerun import RUN_ID, find_faulty_operation
from stress.runner.soft_nic import NicFailed, SoftNic
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet


class SyntheticRun(Run):
    _nic: SoftNic | None = None
    _investigation: Investigation | None = None

    def _follow(self) -> None:
        try:
            self._start(self._place()).follow()
        except NicFailed as error:
            has_begun = any(status.started_steps for status in self._record.statuses)
            raise (CannotGoOn if has_begun else CannotStart)(str(error)) from None

    def _start(self, fleet: "Fleet") -> Investigation:
        scenario, record = self._scenario, self._record
        self._hardware.begin(fleet, self._tick)
        fleet.start(scenario, record.origin_ns, self._tick)
        for rank, facts in enumerate(record.facts):
            offset_ns, error_ns = fleet.offsets_ns[scenario.topology.node_of(rank)]
            facts |= {"clock_offset_s": offset_ns / 1e9, "clock_error_s": error_ns / 1e9}
        if scenario.topology.has_soft_nic:
            self._nic = SoftNic(scenario, fleet, record, self._history)
        self._investigation = Investigation(
            scenario,
            fleet,
            record,
            self._nic,
            self._tick,
            allow_commands=self._options.allow_commands,
        )
        return self._investigation

    def _stop(self, hurried: bool) -> None:
        record, investigation = self._record, self._investigation
        troubled = bool(record.observations) or self._outcome is Outcome.INTERRUPTED
        record.keep_last_calls()
        if investigation is not None:
            investigation.before_stop()
        if self._nic is not None and investigation is not None:
            self._about.soft_nic = self._nic.store()
            self._about.culprit_without_queues = investigation.culprit_without_queues
        if self._fleet is not None:
            for report in self._fleet.stop(troubled, HURRIED_STOP_S if hurried else STOP_S):
                record.take(report, ending=True)

    def _gather(self, hurried: bool) -> None:
        investigation, about = self._investigation, self._about
        if investigation is None:
            return
        if self._outcome is not Outcome.NOT_STARTED:
            investigation.after_stop()
            about.slow_links = [list(pair) for pair in investigation.slow_links]
            about.slow_evidence = list(investigation.slow_evidence)
            about.loaded, about.deadline = investigation.loaded, investigation.deadline
            if investigation.first is not None and self._cut_short is None and not hurried:
                # The evidence of this run must not wait for the next.
                self._save(final=False)
                about.rerun = find_faulty_operation(
                    self._scenario, investigation.first, self._again
                )
                self._cut_short = self._interrupt.reason
        about.warnings += investigation.warnings
        self._cut_short = self._cut_short or investigation.doubt

    def _tick(self) -> None:
        super()._tick()
        if self._nic is not None:
            self._nic.tick()

    def _progress(self) -> tuple[str, int]:
        statuses = self._record.statuses
        place = Schedule.of(self._scenario).place(min(status.position for status in statuses))
        activity = self._activity if self._investigation is None else self._investigation.activity
        activity = activity or (place.phase if place.phase in START_PHASES else RUNNING)
        return activity, min(status.steps for status in statuses)

    def _again(self, scenario: Scenario) -> dict[str, Any]:
        options = replace(self._options, out=self._about.path, run_id=RUN_ID)
        try:
            surroundings = (self._cluster, self._interrupt, self._on_progress)
            return SyntheticRun(scenario, options, *surroundings).run()
        except BadInput as error:
            return {"failure": None, "outcome": "not_started", "reason": str(error), "path": None}

    def _facts(self, outcome: Outcome, cut_short: str | None) -> RunFacts:
        scenario, record, investigation = self._scenario, self._record, self._investigation
        if self._fleet is None or investigation is None or outcome is Outcome.NOT_STARTED:
            return RunFacts(outcome=outcome, cut_short=cut_short)
        hosts, gpus = self._fleet.hosts, record.gpus
        # Each rank says which GPU it has, if any, before it waits for the others.
        on_gpus = scenario.backend_info.needs_gpu is not False
        known = not on_gpus or all("versions" in facts for facts in record.facts)
        transport = transport_of(scenario, gpus, self._hardware.observed()) if known else None
        if self._nic is not None:
            transport = soft_transport(self._nic.counters)
        problem = None
        if investigation.lost is not None:
            problem = survival_problem(
                scenario, investigation.lost, record.statuses, record.observations
            )
        waited_s = 0.0 if investigation.first is None else record.detection_s(investigation.first)
        return RunFacts(
            outcome=outcome if investigation.first is None else Outcome.FAILED,
            cut_short=cut_short,
            failure=investigation.first,
            culprit=investigation.culprit,
            wrong_data=wrong_data_beside(
                scenario, investigation.first, record.observations, record.shares_gpus
            ),
            operation=self._faulty_operation(investigation.first),
            stragglers=investigation.stragglers,
            lost=investigation.lost,
            survival_problem=problem,
            fired=frozenset(record.fired),
            injected=is_injected(scenario, record.fired, investigation.first, waited_s),
            statuses=tuple(record.statuses),
            rows_checked=record.traffic.rows_checked,
            hosts=hosts,
            gpus=len(set(gpus.values())) if known else None,
            transport=transport,
        )

    def _faulty_operation(self, first: FailureRow | None) -> str | None:
        if first is not None and self._scenario.compute.sync:
            return first.operation
        return (self._about.rerun or {}).get("operation")

"""Runs one scenario: place, start, watch, stop, gather, judge and store."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from stress.analysis.injection import is_injected
from stress.analysis.survival import survival_problem
from stress.analysis.transport import soft_transport, transport_of
from stress.analysis.verdict import RunFacts
from stress.analysis.wrong_data import wrong_data_beside
from stress.errors import BadInput, CannotStart
from stress.fields.steps import START_PHASES
from stress.history.durability import why_it_vanishes
from stress.history.records import FailureRow, RunRow
from stress.kinds import Outcome, Verdict
from stress.launch.cluster import Cluster
from stress.limits import predict
from stress.markers.position import Schedule
from stress.runner.document import About, document, run_row
from stress.runner.fault_scheduler import refuse_faults
from stress.runner.folder import UNFINISHED, new_run_id, open_history
from stress.runner.hardware import Hardware
from stress.runner.interrupt import Interrupt, Interrupted
from stress.runner.investigation import Investigation
from stress.runner.recorder import Recorder
from stress.runner.rerun import RUN_ID, find_faulty_operation
from stress.runner.soft_nic import NicFailed, SoftNic
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

# The folder is written once a second, and a verdict takes longer to make with every node.
_SAVE_EVERY_S, _SAVE_EVERY_NODE_S = 0.25, 0.006
# For ranks to die and free their GPUs. `ray job stop` sends SIGKILL 3 s after its SIGTERM.
_STOP_S, _HURRIED_STOP_S = 20.0, 0.8
# For the last counters, and for a store that is away when the run ends.
_READ_S, _HURRIED_READ_S = 5.0, 0.2
_CLOSE_S, _HURRIED_CLOSE_S = 60.0, 10.0


@dataclass(frozen=True, kw_only=True)
class Options:
    out: str = "results"
    run_id: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    # A scenario file may come from anyone, so its `command` faults run only with this.
    allow_commands: bool = False


@dataclass(frozen=True, kw_only=True)
class Progress:
    # What the run is doing, in a few words.
    activity: str
    steps: int
    elapsed_s: float
    warnings: tuple[str, ...]


def run_scenario(
    scenario: Scenario,
    options: Options,
    cluster: Cluster,
    interrupt: Interrupt,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> dict[str, Any]:
    """Returns what `verdict.json` holds. One `cluster` serves any number of runs in turn."""
    refuse_faults(scenario, options.allow_commands, cluster.embedded)
    return _Run(scenario, options, cluster, interrupt, on_progress).run()


class _Run:
    def __init__(
        self,
        scenario: Scenario,
        options: Options,
        cluster: Cluster,
        interrupt: Interrupt,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._scenario = scenario
        self._options = options
        self._cluster = cluster
        self._interrupt = interrupt
        self._on_progress = on_progress
        run_id = new_run_id(scenario.name) if options.run_id is None else options.run_id
        self._history = open_history(scenario, options.out, run_id)
        self._record = Recorder(scenario, self._history, time.monotonic_ns())
        self._about = About(
            run_id=run_id,
            path=self._history.location,
            labels=options.labels,
            address=cluster.address,
            warnings=[str(violation) for violation in predict(scenario)],
        )
        if vanishes := why_it_vanishes(self._about.path):
            self._about.warnings.insert(0, vanishes)
        self._hardware = Hardware(scenario, self._record, self._about.warnings)
        self._fleet: Fleet | None = None
        self._nic: SoftNic | None = None
        self._investigation: Investigation | None = None
        self._outcome = Outcome.INTERRUPTED
        self._cut_short: str | None = UNFINISHED
        self._activity = "starting Ray"
        self._saved_s = 0.0

    def run(self) -> dict[str, Any]:
        # Whatever kills this process from here on, the folder says that the run is inconclusive.
        self._save(final=False)
        self._history.start()
        if self._history.error:
            raise BadInput(f"{self._about.path} cannot be written: {self._history.error}")
        try:
            investigation = self._start(self._place())
            investigation.follow()
            self._outcome, self._cut_short = Outcome.CLEAN, None
        except CannotStart as error:
            self._outcome, self._cut_short = Outcome.NOT_STARTED, str(error)
        except NicFailed as error:
            has_begun = any(status.started_steps for status in self._record.statuses)
            self._outcome = Outcome.INTERRUPTED if has_begun else Outcome.NOT_STARTED
            self._cut_short = str(error)
        except Interrupted:
            self._cut_short = self._interrupt.reason or "the agents lost contact with the driver"
        except Exception as error:
            self._cut_short = f"a bug in epstress: {error!r}"
            raise
        finally:
            # After a signal, there is time only for what the folder cannot do without.
            hurried = self._interrupt.reason is not None
            self._stop(hurried)
            self._gather(hurried)
            result = self._store(hurried)
        return result

    def _place(self) -> "Fleet":
        scenario, record = self._scenario, self._record
        self._tick()
        with self._interrupt.at_once():
            self._cluster.connect(scenario)
        self._about.ray_up_s, self._activity = round(record.now_s(), 3), "placing agents"
        self._fleet = fleet = self._cluster.fleet_for(scenario, self._tick)
        fleet.meet(scenario, self._tick)
        return fleet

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
            for report in self._fleet.stop(troubled, _HURRIED_STOP_S if hurried else _STOP_S):
                record.take(report, ending=True)
        self._hardware.end(_HURRIED_READ_S if hurried else _READ_S)

    def _gather(self, hurried: bool) -> None:
        investigation, about = self._investigation, self._about
        if investigation is None:
            return
        if self._outcome is not Outcome.NOT_STARTED:
            investigation.after_stop()
            about.slow_links = [list(pair) for pair in investigation.slow_links]
            about.slow_evidence = list(investigation.slow_evidence)
            about.loaded = investigation.loaded
            if investigation.first is not None and self._cut_short is None and not hurried:
                # The evidence of this run must not wait for the next.
                self._save(final=False)
                about.rerun = find_faulty_operation(
                    self._scenario, investigation.first, self._again
                )
                self._cut_short = self._interrupt.reason
        about.warnings += investigation.warnings
        self._cut_short = self._cut_short or investigation.doubt

    def _store(self, hurried: bool) -> dict[str, Any]:
        result = self._save(final=True)
        if not self._history.close(_HURRIED_CLOSE_S if hurried else _CLOSE_S):
            result["warnings"].append(f"the history is incomplete: {self._history.error}")
            if result["verdict"] == Verdict.PASS:
                result |= {"verdict": Verdict.INCONCLUSIVE.value, "reason": result["warnings"][-1]}
        return result

    def _tick(self) -> None:
        """Every wait of the run calls this. It raises to end the run."""
        self._interrupt.check()
        if self._record.abandoned:
            raise Interrupted
        self._hardware.tick()
        if self._nic is not None:
            self._nic.tick()
        every_s = max(_SAVE_EVERY_S, _SAVE_EVERY_NODE_S * self._scenario.topology.nodes)
        if self._record.now_s() - self._saved_s >= every_s:
            self._save(final=False)
        statuses = self._record.statuses
        place = Schedule.of(self._scenario).place(min(status.position for status in statuses))
        activity = self._activity if self._investigation is None else self._investigation.activity
        self._on_progress(
            Progress(
                activity=activity or (place.phase if place.phase in START_PHASES else "running"),
                steps=min(status.steps for status in statuses),
                elapsed_s=self._record.now_s(),
                warnings=tuple(self._about.warnings),
            )
        )

    def _again(self, scenario: Scenario) -> dict[str, Any]:
        options = replace(self._options, out=self._about.path, run_id=RUN_ID)
        try:
            return _Run(scenario, options, self._cluster, self._interrupt, self._on_progress).run()
        except BadInput as error:
            return {"failure": None, "outcome": "not_started", "reason": str(error), "path": None}

    def _save(self, final: bool) -> dict[str, Any]:
        self._saved_s = self._record.now_s()
        facts = self._facts(final)
        self._record.save(facts.failure, final)
        result = document(self._scenario, self._about, self._record, facts, self._hardware)
        self._history.replace(RunRow, [run_row(result, self._about)])
        self._history.put_verdict(result)
        return result

    def _facts(self, final: bool) -> RunFacts:
        scenario, record, investigation = self._scenario, self._record, self._investigation
        # Until the ranks are gone, the run can still be killed.
        cut_short = self._cut_short if final else UNFINISHED
        outcome = self._outcome if final else Outcome.INTERRUPTED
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

"""Runs one scenario and leaves its folder."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stress.analysis.blame import blame
from stress.analysis.evidence import Culprit, Evidence
from stress.analysis.first_cause import first_cause
from stress.analysis.survival import survival_problem
from stress.analysis.transport import transport_of
from stress.analysis.verdict import Happened
from stress.errors import BadInput, CannotStart
from stress.history.records import FailureRow, RunRow
from stress.kinds import CulpritKind, FailureKind, Outcome, Verdict
from stress.launch.cluster import Cluster
from stress.limits import predict
from stress.markers.position import Schedule
from stress.runner.document import About, document, run_row
from stress.runner.folder import new_run_id, open_history
from stress.runner.interrupt import Interrupt, Interrupted
from stress.runner.record import Recorder
from stress.runner.watch import Watch
from stress.scenario.rank_faults import Delay, Freeze, Hang, SmContention
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

_SAVE_EVERY_S = 0.25
# For ranks to die and free their GPUs. `ray job stop` sends SIGKILL 3 s after its SIGTERM.
_STOP_S, _HURRIED_STOP_S = 20.0, 0.8
_UNFINISHED = "the driver was killed, or is still running"


@dataclass(frozen=True, kw_only=True)
class Options:
    out: str = "results"
    run_id: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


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
        self._fleet: Fleet | None = None
        self._watch: Watch | None = None
        self._first: FailureRow | None = None
        self._culprit: Culprit | None = None
        self._outcome = Outcome.INTERRUPTED
        self._cut_short: str | None = _UNFINISHED
        self._activity: str | None = "starting Ray"
        self._saved_s = 0.0

    def run(self) -> dict[str, Any]:
        # Whatever kills this process from here on, the folder says that the run is inconclusive.
        self._save(final=False)
        self._history.start()
        if self._history.error:
            self._history.close()
            raise BadInput(f"{self._about.path} cannot be written: {self._history.error}")
        try:
            self._go()
        except CannotStart as error:
            self._outcome, self._cut_short = Outcome.NOT_STARTED, str(error)
        except Interrupted:
            self._cut_short = self._interrupt.reason or "the agents lost contact with the driver"
        except Exception as error:
            self._cut_short = f"a bug in epstress: {error!r}"
            raise
        finally:
            result = self._finish()
        return result

    def _go(self) -> None:
        scenario, record = self._scenario, self._record
        self._tick()
        with self._interrupt.at_once():
            self._cluster.connect()
        self._about.ray_up_s, self._activity = round(record.now_s(), 3), "placing agents"
        self._fleet = fleet = self._cluster.fleet_for(scenario, self._tick)
        fleet.start(scenario, record.origin_ns, self._tick)
        for status in record.statuses:
            node = scenario.topology.node_of(status.rank)
            offset_s, error_s = (ns / 1e9 for ns in fleet.offsets_ns[node])
            clock = {"clock_offset_s": offset_s, "clock_error_s": error_s}
            record.facts[status.rank] |= {"host": fleet.infos[node].host, **clock}
        self._watch, self._activity = Watch(scenario, fleet, record, self._tick), None
        self._watch.until_the_end_or_a_failure()
        if record.observations:
            self._follow_failure(self._watch)
        self._outcome, self._cut_short = Outcome.CLEAN, None

    def _follow_failure(self, watch: Watch) -> None:
        self._activity = "gathering evidence"
        watch.settle()
        first, culprit = self._conclude(watch.evidence())
        scenario = self._scenario
        is_a_loss = first.kind in (FailureKind.PROCESS_DIED, FailureKind.STALL)
        if scenario.survives and is_a_loss and culprit.ranks:
            self._activity = f"{first.kind}: waiting for the others to go on"
            watch.until_survivors_end(culprit.ranks)
            self._about.lost = culprit.ranks
        elif seconds := self._linger_s(first):
            self._activity = f"{first.kind}: up to {seconds:g} s for the library's own timeout"
            watch.linger(seconds, culprit.ranks)

    def _conclude(self, evidence: Evidence) -> tuple[FailureRow, Culprit]:
        first = first_cause(evidence)
        culprit = blame(evidence, first)
        if first.source == "watchdog" and culprit.kind is CulpritKind.RANK:
            # The victims may be a call ahead or behind. The stall is where the culprit is.
            place = evidence.schedule.place(
                min(evidence.statuses[r].position for r in culprit.ranks)
            )
            index = self._record.observations.index(first)
            first = dataclasses.replace(
                first, phase=place.phase, step=place.step, layer=place.layer
            )
            self._record.observations[index] = first
        self._first, self._culprit = first, culprit
        return first, culprit

    def _linger_s(self, first: FailureRow) -> float:
        """If nobody asked for the stall, the library's own timeout lines are the evidence."""
        scenario = self._scenario
        if scenario.deadlines.linger is not None:
            return scenario.deadlines.linger
        stalls = (Freeze, Hang, Delay, SmContention)
        fired = [scenario.faults[index] for index in self._record.fired]
        asked_for = any(
            isinstance(fault, stalls)
            and (fault.duration is None or fault.duration >= self._shortest_s)
            for fault in fired
        )
        return scenario.patience_s if first.kind == FailureKind.STALL and not asked_for else 0.0

    @property
    def _shortest_s(self) -> float:
        deadlines = self._scenario.deadlines
        return min(deadlines.step, deadlines.warmup, deadlines.startup)

    def _tick(self) -> None:
        self._interrupt.check()
        if self._record.abandoned:
            raise Interrupted
        if self._record.now_s() - self._saved_s >= _SAVE_EVERY_S:
            self._save(final=False)
        statuses = self._record.statuses
        place = Schedule.of(self._scenario).place(min(status.position for status in statuses))
        self._on_progress(
            Progress(
                activity=self._activity or ("running" if place.step is not None else place.phase),
                steps=min(status.steps for status in statuses),
                elapsed_s=self._record.now_s(),
                warnings=tuple(self._about.warnings),
            )
        )

    def _finish(self) -> dict[str, Any]:
        record, hurried = self._record, self._interrupt.reason is not None
        if self._watch is not None and self._outcome is not Outcome.CLEAN:
            record.keep_last_calls()
        before = self._watch.evidence() if self._watch else None
        if self._fleet is not None:
            dump_stacks = self._first is not None or hurried
            for report in self._fleet.stop(dump_stacks, _HURRIED_STOP_S if hurried else _STOP_S):
                record.take(report, ending=True)
        if self._first is None and before is not None and record.observations:
            # The run was cut short before the evidence was complete, or wrong data came in last.
            self._conclude(dataclasses.replace(before, observations=tuple(record.observations)))
        result = self._save(final=True)
        if not self._history.close():
            result["warnings"].append(f"the history is incomplete: {self._history.error}")
            if result["verdict"] == Verdict.PASS:
                result |= {"verdict": Verdict.INCONCLUSIVE.value, "reason": result["warnings"][-1]}
        return result

    def _save(self, final: bool) -> dict[str, Any]:
        self._saved_s = self._record.now_s()
        self._record.save(self._first, final)
        result = document(self._scenario, self._about, self._record, self._happened(final))
        self._history.replace(RunRow, [run_row(result, self._about)])
        self._history.put_verdict(result)
        return result

    def _happened(self, final: bool) -> Happened:
        scenario, record, lost = self._scenario, self._record, self._about.lost
        started = self._watch is not None and self._outcome is not Outcome.NOT_STARTED
        hosts = self._fleet.hosts if self._fleet is not None and started else None
        connected = started and all("versions" in facts for facts in record.facts)
        gpus = record.gpus
        problem = None
        if lost is not None:
            problem = survival_problem(scenario, lost, record.statuses, record.observations)
        # Until the ranks are gone, the run can still be killed.
        cut_short = self._cut_short if final else _UNFINISHED
        outcome = self._outcome if final else Outcome.INTERRUPTED
        return Happened(
            outcome=Outcome.FAILED if self._first is not None else outcome,
            cut_short=cut_short,
            failure=self._first,
            culprit=self._culprit,
            survival_problem=problem,
            fired=frozenset(record.fired),
            statuses=tuple(record.statuses),
            hosts=hosts,
            gpus=len(set(gpus.values())) if connected else None,
            transport=transport_of(scenario, hosts, gpus) if hosts and connected else None,
        )

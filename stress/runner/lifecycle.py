"""What a run of any target does: place, follow, stop, gather, judge and store."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stress.analysis.verdict import RunFacts
from stress.errors import BadInput, CannotStart
from stress.history.durability import why_it_vanishes
from stress.history.records import RunRow
from stress.kinds import Outcome, Verdict
from stress.launch.cluster import Cluster
from stress.limits import predict
from stress.runner.document import About, document, run_row
from stress.runner.folder import UNFINISHED, new_run_id, open_history
from stress.runner.hardware import Hardware
from stress.runner.interrupt import Interrupt, Interrupted
from stress.runner.options import Options, Progress
from stress.runner.recorder import Recorder
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

# The folder is written once a second, and a verdict takes longer to make with every node.
_SAVE_EVERY_S, _SAVE_EVERY_NODE_S = 0.25, 0.006
# For ranks to die and free their GPUs. `ray job stop` sends SIGKILL 3 s after its SIGTERM.
STOP_S, HURRIED_STOP_S = 20.0, 0.8
# For the last counters, and for a store that is away when the run ends.
_READ_S, _HURRIED_READ_S = 5.0, 0.2
_CLOSE_S, _HURRIED_CLOSE_S = 60.0, 10.0


class Run(ABC):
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
            self._follow()
            self._outcome, self._cut_short = Outcome.CLEAN, None
        except CannotStart as error:
            self._outcome, self._cut_short = Outcome.NOT_STARTED, str(error)
        except CannotGoOn as error:
            self._outcome, self._cut_short = Outcome.INTERRUPTED, str(error)
        except Interrupted:
            self._cut_short = self._interrupt.reason or "the agents lost contact with the driver"
        except Exception as error:
            self._cut_short = f"a bug in epstress: {error!r}"
            raise
        finally:
            # After a signal, there is time only for what the folder cannot do without.
            hurried = self._interrupt.reason is not None
            self._stop(hurried)
            self._hardware.end(_HURRIED_READ_S if hurried else _READ_S)
            self._gather(hurried)
            result = self._store(hurried)
        return result

    @abstractmethod
    def _follow(self) -> None:
        """Start the target, and watch it until it is done or its failure has been examined."""

    @abstractmethod
    def _stop(self, hurried: bool) -> None:
        """Called however `_follow` ended."""

    @abstractmethod
    def _gather(self, hurried: bool) -> None:
        """Take in what is known only once the target has stopped."""

    @abstractmethod
    def _facts(self, outcome: Outcome, cut_short: str | None) -> RunFacts:
        """What the verdict rests on, so far."""

    @abstractmethod
    def _progress(self) -> tuple[str, int]:
        """What the run is doing, and how much it has done."""

    def _place(self) -> "Fleet":
        scenario, record = self._scenario, self._record
        self._tick()
        with self._interrupt.at_once():
            self._cluster.connect(scenario)
        self._about.ray_up_s, self._activity = round(record.now_s(), 3), "placing agents"
        self._fleet = fleet = self._cluster.fleet_for(scenario, self._tick)
        fleet.meet(scenario, self._tick)
        return fleet

    def _tick(self) -> None:
        """Every wait of the run calls this. It raises to end the run."""
        self._interrupt.check()
        if self._record.abandoned:
            raise Interrupted
        self._hardware.tick()
        every_s = max(_SAVE_EVERY_S, _SAVE_EVERY_NODE_S * self._scenario.topology.nodes)
        if self._record.now_s() - self._saved_s >= every_s:
            self._save(final=False)
        activity, steps = self._progress()
        elapsed_s, warnings = self._record.now_s(), tuple(self._about.warnings)
        self._on_progress(
            Progress(activity=activity, steps=steps, elapsed_s=elapsed_s, warnings=warnings)
        )

    def _save(self, final: bool) -> dict[str, Any]:
        self._saved_s = self._record.now_s()
        # Until the ranks are gone, the run can still be killed.
        ending = (self._outcome, self._cut_short) if final else (Outcome.INTERRUPTED, UNFINISHED)
        facts = self._facts(*ending)
        self._record.save(facts.failure, final)
        result = document(self._scenario, self._about, self._record, facts, self._hardware)
        self._history.replace(RunRow, [run_row(result, self._about)])
        self._history.put_verdict(result)
        return result

    def _store(self, hurried: bool) -> dict[str, Any]:
        result = self._save(final=True)
        if not self._history.close(_HURRIED_CLOSE_S if hurried else _CLOSE_S):
            result["warnings"].append(f"the history is incomplete: {self._history.error}")
            if result["verdict"] == Verdict.PASS:
                result |= {"verdict": Verdict.INCONCLUSIVE.value, "reason": result["warnings"][-1]}
        return result


class CannotGoOn(Exception):
    """A part of epstress itself has failed in mid-run, which says nothing of the target."""

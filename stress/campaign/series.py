"""What `run --repeat`, `sweep` and `shrink` share: making runs one after another, and saving them.

The folder has `verdict.json` and `trials/<run_id>/`, each an ordinary run.
"""

import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any, TypeVar

from stress import __version__
from stress.analysis.trials import Trial, what_ran
from stress.campaign.folder import TRIALS, CampaignFolder
from stress.errors import BadInput
from stress.history.records import FORMAT
from stress.history.results.run import RunResult
from stress.history.results.series import SeriesResult
from stress.kinds import Outcome, Verdict
from stress.launch.cluster import Cluster
from stress.runner.fault_scheduler import refuse_faults
from stress.runner.folder import stored_scenario
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import RESOLVED_NAME
from stress.scenario.remote import Uri, is_uri
from stress.scenario.schema import Scenario

AnySeries = TypeVar("AnySeries", bound=SeriesResult)


@dataclass(frozen=True)
class Session:
    """Where a command's runs take place. `say` is given a line for each run and warning."""

    options: Options
    cluster: Cluster
    interrupt: Interrupt
    say: Callable[[str], None] = lambda line: None


class CutShort(Exception):
    """No further run can be made. What has been run still counts."""


class RunSeries:
    def __init__(self, kind: str, scenarios: list[Scenario], session: Session) -> None:
        """The first of `scenarios` is stored. All are checked before the folder is made."""
        options = session.options
        for scenario in scenarios:
            refuse_faults(scenario, options.allow_commands, session.cluster.embedded)
        self._kind, self._session, self._name = kind, session, scenarios[0].name
        self._folder = folder = CampaignFolder(options, f"{kind}-{self._name}")
        labels = {**options.labels, kind: folder.run_id}
        out = _inside(folder.as_out, TRIALS)
        self._options = replace(options, out=out, labels=labels, keeps_server=True)
        self._started_at, self._started_s = datetime.now(timezone.utc), time.monotonic()
        self.trials: list[Trial] = []
        self.warnings: list[str] = []
        self.warn(folder.warning)
        self.scenario_path = _inside(folder.location, RESOLVED_NAME)
        if error := self.put_scenario(scenarios[0]):
            raise BadInput(error)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    @property
    def replay(self) -> str:
        """The command that runs the stored scenario once."""
        address = self._session.cluster.address
        where = [] if address is None else ["--address", address]
        return shlex.join(["epstress", "run", self._folder.location, *where])

    def run(self, scenario: Scenario, note: str = "", **labels: str) -> Trial:
        """Raises `CutShort` after a signal, and when the folder can no longer be written."""
        session, number = self._session, len(self.trials)
        if session.interrupt.reason is not None:
            raise CutShort(session.interrupt.reason)
        # Ids stay distinct when the trials of many folders are queried together.
        run_id = f"{self._folder.run_id[:120]}-{number:04d}"
        options = replace(self._options, run_id=run_id, labels=self._options.labels | labels)
        try:
            document = run_scenario(scenario, options, session.cluster, session.interrupt)
        except BadInput as error:
            raise CutShort(str(error)) from None
        result = RunResult.model_validate(document)
        trial = Trial.of(result, scenario)
        self.trials.append(trial)
        session.say(f"[{self.elapsed_s:6.1f} s] {note or f'run {number + 1}'}: {trial}")
        for warning in result.warnings:
            self.warn(warning)
        if session.interrupt.reason is not None and not trial.counts:
            raise CutShort(session.interrupt.reason)
        return trial

    def run_all(self, runs: Iterable[tuple[Scenario, str, dict[str, str]]]) -> Iterator[Trial]:
        """Run each scenario with its note and labels. A run that cannot start ends the series."""
        for scenario, note, labels in runs:
            trial = self.run(scenario, note, **labels)
            yield trial
            if trial.outcome == Outcome.NOT_STARTED:
                raise CutShort(f"{note or 'a run'} did not start: {trial.reason}")

    def warn(self, warning: str | None) -> None:
        if warning and warning not in self.warnings:
            self.warnings.append(warning)
            self._session.say(f"warning: {warning}")

    def put_scenario(self, scenario: Scenario) -> str | None:
        """Store the scenario. Returns why it could not be written, or None."""
        text, hidden = stored_scenario(scenario)
        if hidden:
            self.warn(
                f"{RESOLVED_NAME} leaves out these secrets. Export them for a replay: {hidden}"
            )
        try:
            self._folder.put(RESOLVED_NAME, text.encode())
        except BadInput as error:
            return str(error)
        return None

    def shared_fields(self) -> dict[str, Any]:
        """The fields of `SeriesResult` that every kind of series fills in the same way."""
        return dict(
            what_ran(self.trials),
            format=FORMAT,
            type=self._kind,
            run_id=self._folder.run_id,
            path=self._folder.location,
            name=self._name,
            trials=len(self.trials),
            runs=[trial.stored() for trial in self.trials],
            warnings=list(self.warnings),
            labels=self._session.options.labels,
            started_at=self._started_at.isoformat(timespec="milliseconds"),
            duration_s=round(self.elapsed_s, 3),
            epstress_version=__version__,
        )

    def save(self, result: AnySeries) -> AnySeries:
        """Write `verdict.json`. A pass that could not be stored becomes inconclusive."""
        error = self._folder.try_to_save(result)
        if error and result.verdict is Verdict.PASS:
            result.verdict, result.reason = Verdict.INCONCLUSIVE, error
        return result


def _inside(location: str, name: str) -> str:
    """A URI's options come after its path."""
    return (Uri.parse(location) / name).whole if is_uri(location) else f"{location}/{name}"

"""What `run --repeat`, `sweep` and `shrink` share: runs in turn, in a folder that is always whole.

The folder has `verdict.json` and `trials/<run_id>/`, each an ordinary run.
"""

import json
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from stress import __version__
from stress.analysis.trials import Trial, what_ran
from stress.errors import BadInput
from stress.history.lasting import why_it_vanishes
from stress.history.records import FORMAT
from stress.history.store import Store
from stress.history.writer import VERDICT_NAME
from stress.kinds import Outcome, Verdict
from stress.launch.cluster import Cluster
from stress.runner.conductor import refuse_faults
from stress.runner.folder import checked_run_id, new_run_id, stored_scenario
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import RESOLVED_NAME
from stress.scenario.remote import Uri, is_uri
from stress.scenario.schema import Scenario

TRIALS = "trials"


@dataclass(frozen=True)
class Session:
    """Where a command's runs take place. `say` is given a line for each run and warning."""

    options: Options
    cluster: Cluster
    interrupt: Interrupt
    say: Callable[[str], None] = lambda line: None


class CutShort(Exception):
    """No further run can be made. What has been run still counts."""


class Series:
    def __init__(self, kind: str, scenarios: list[Scenario], session: Session) -> None:
        """The first of `scenarios` is stored. All are checked before the folder is made."""
        options = session.options
        for scenario in scenarios:
            refuse_faults(scenario, options.allow_commands, session.cluster.embedded)
        self._kind, self._session, self._name = kind, session, scenarios[0].name
        given_id = options.run_id
        self._run_id = new_run_id(f"{kind}-{self._name}") if given_id is None else given_id
        self._store = Store(options.out, checked_run_id(self._run_id))
        labels = {**options.labels, kind: self._run_id}
        self._options = replace(options, out=inside(self._store.as_out, TRIALS), labels=labels)
        self._started_at, self._started_s = datetime.now(timezone.utc), time.monotonic()
        self.trials: list[Trial] = []
        self.warnings: list[str] = []
        self.warn(why_it_vanishes(self._store.location))
        self.scenario_path = inside(self._store.location, RESOLVED_NAME)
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
        return shlex.join(["epstress", "run", self._store.location, *where])

    def run(self, scenario: Scenario, note: str = "", **labels: str) -> Trial:
        """Raises `CutShort` after a signal, and when the folder can no longer be written."""
        session, number = self._session, len(self.trials)
        if session.interrupt.reason is not None:
            raise CutShort(session.interrupt.reason)
        # Ids stay distinct when the trials of many folders are queried together.
        run_id = f"{self._run_id[:120]}-{number:04d}"
        options = replace(self._options, run_id=run_id, labels=self._options.labels | labels)
        try:
            result = run_scenario(scenario, options, session.cluster, session.interrupt)
        except BadInput as error:
            raise CutShort(str(error)) from None
        trial = Trial.of(result, scenario)
        self.trials.append(trial)
        session.say(f"[{self.elapsed_s:6.1f} s] {note or f'run {number + 1}'}: {trial}")
        for warning in result["warnings"]:
            self.warn(warning)
        if session.interrupt.reason is not None and not trial.counts:
            raise CutShort(session.interrupt.reason)
        return trial

    def run_all(self, runs: Iterable[tuple[Scenario, str, dict[str, str]]]) -> Iterator[Trial]:
        """Each is a scenario, its note and its labels. One that cannot start ends the series."""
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
        """Returns why it could not be written."""
        text, hidden = stored_scenario(scenario)
        if hidden:
            self.warn(f"left out of {RESOLVED_NAME} as secrets, to be exported: {hidden}")
        return self._put(RESOLVED_NAME, text)

    def save(self, verdict: Verdict, reason: str, finished: bool, **body: Any) -> dict[str, Any]:
        """Write `verdict.json` and return it. A result that was not stored is no pass."""
        document = {
            "format": FORMAT,
            "type": self._kind,
            "run_id": self._run_id,
            "path": self._store.location,
            "name": self._name,
            "verdict": verdict.value,
            "reason": reason,
            "finished": finished,
            "injected": any(trial.injected for trial in self.trials),
            "trials": len(self.trials),
            **what_ran(self.trials),
            **body,
            "runs": [trial.as_json() for trial in self.trials],
            "warnings": list(self.warnings),
            "labels": self._session.options.labels,
            "started_at": self._started_at.isoformat(timespec="milliseconds"),
            "duration_s": round(self.elapsed_s, 3),
            "epstress_version": __version__,
        }
        if error := self._put(VERDICT_NAME, json.dumps(document, indent=2) + "\n"):
            document["warnings"].append(error)
            if verdict is Verdict.PASS:
                document |= {"verdict": Verdict.INCONCLUSIVE.value, "reason": error}
        return document

    def _put(self, name: str, text: str) -> str | None:
        try:
            self._store.put(name, text.encode())
        except OSError as error:
            return f"{self._store.location} cannot be written: {error.strerror or error}"
        return None


def inside(location: str, name: str) -> str:
    """A URI's options come after its path."""
    return (Uri.parse(location) / name).whole if is_uri(location) else f"{location}/{name}"

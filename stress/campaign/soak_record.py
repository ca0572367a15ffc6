"""A soak's folder: opens it, new or to be resumed, and keeps its verdict up to date."""

import json
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import yaml

from stress import __version__
from stress.analysis.wording import counted
from stress.campaign.series import TRIALS, UNFINISHED
from stress.campaign.soak_ledger import Entry, Ledger
from stress.campaign.soak_loading import Loaded
from stress.campaign.soak_tally import Tally
from stress.errors import BadInput
from stress.history.lasting import why_it_vanishes
from stress.history.reader import Folder
from stress.history.records import FORMAT
from stress.history.store import Store, place_of
from stress.history.writer import VERDICT_NAME
from stress.kinds import Outcome, Verdict
from stress.runner.folder import checked_run_id, new_run_id
from stress.runner.run import Options
from stress.scenario.campaign_loading import CAMPAIGN_NAME
from stress.scenario.remote import Uri

_MAX_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Plan:
    loaded: Loaded
    # The soak ends at whichever comes first. Each counts what was done before a resume.
    duration_s: float | None = None
    trials: int | None = None
    resume: bool = False
    baseline: Folder | None = None
    # More files to keep beside the verdict, each made from it.
    renderers: Mapping[str, Callable[[dict[str, Any]], bytes]] | None = None


class Record:
    def __init__(self, plan: Plan, options: Options, address: str | None) -> None:
        """Raises `BadInput`."""
        self._plan, self._space = plan, plan.loaded.space
        self._began_s = time.monotonic()
        is_timed = plan.duration_s or plan.trials or self._space.soak.duration
        if not is_timed and not plan.resume:
            raise BadInput("the campaign has no soak.duration: give --duration or --trials")
        given_id = options.run_id
        self.run_id = new_run_id(self._space.name) if given_id is None else checked_run_id(given_id)
        self._store = Store(options.out, self.run_id, existing=plan.resume)
        self.warnings = [
            *filter(None, [why_it_vanishes(self._store.location)]),
            *plan.loaded.warnings,
        ]
        self._flags = ["--address", address] if address else []
        self._flags += ["--allow-commands"] * options.allow_commands
        self.folder, self._before = self._open()
        self.ledger, self.tally = Ledger(self._store, self.folder), Tally(self._space)
        self._write(self.ledger.claim)
        for entry in self.ledger.read():
            self.tally.add(entry)
        if self.tally.trials < self._before.get("trials", 0):
            raise BadInput(
                f"{self.folder.location}: its ledger is incomplete, so it cannot be resumed"
            )
        before, last = self._before, self.tally.last
        self.labels = {**before.get("labels", {}), **options.labels}
        self._spent_s: float = max(before.get("duration_s", 0.0), last.elapsed_s if last else 0.0)
        self.budget_s, self.max_trials = plan.duration_s, plan.trials
        if not (plan.duration_s or plan.trials):
            self.max_trials = before.get("max_trials")
            self.budget_s = before.get("budget_s") if before else self._space.soak.duration
        if not (self.budget_s or self.max_trials):
            raise BadInput("the campaign has no soak.duration: give --duration or --trials")
        self._started_at = before.get("started_at") or datetime.now(timezone.utc).isoformat(
            timespec="milliseconds"
        )
        self.baseline: dict[str, Any] | None = None
        self._write(lambda: self._put(self.document(UNFINISHED)))

    @property
    def elapsed_s(self) -> float:
        return self._spent_s + time.monotonic() - self._began_s

    @property
    def is_resumed(self) -> bool:
        return bool(self._before)

    def trial_id(self, attempt: int = 1) -> str:
        """Of the next trial. Ids stay distinct when many soaks are queried together."""
        return f"{self.run_id[:110]}-{self.tally.trials:06d}" + f".{attempt}" * (attempt > 1)

    def as_if_ended(self) -> Folder:
        """For the comparison. The stored verdict must not say `pass` before that is done."""
        folder = self.folder.child()
        folder.verdict = self.document(None)
        return folder

    def count(self, entry: Entry) -> None:
        self.ledger.check_claim()
        self.ledger.add(entry)
        self.tally.add(entry)

    def save(self, document: dict[str, Any]) -> str | None:
        """What went wrong, if anything did. Nothing is lost: the next call writes it all."""
        self.ledger.check_claim()
        try:
            self._put(document)
        except OSError as error:
            return f"{self._store.location} cannot be written: {error.strerror or error}"
        return None

    def document(self, cut_short: str | None) -> dict[str, Any]:
        """`cut_short` says why the soak is not at its end."""
        tally, path, scenario = self.tally, self._store.location, self._space.reference.scenario
        findings = tally.findings(
            lambda trial: self.folder.child(TRIALS, trial).location,
            self._flags,
            cut_short != UNFINISHED,
        )
        coverage = tally.coverage()
        verdict, reason = self._judge(findings, coverage, cut_short)
        outcome = Outcome.INTERRUPTED if cut_short else Outcome.CLEAN
        if findings or (cut_short not in (None, UNFINISHED) and not tally.ran):
            outcome = Outcome.FAILED if findings else Outcome.NOT_STARTED
        again = ["epstress", "soak", path, *self._flags]
        baseline = (
            [] if self._plan.baseline is None else ["--baseline", self._plan.baseline.location]
        )
        return {
            "format": FORMAT,
            "type": "soak",
            "run_id": self.run_id,
            "path": path,
            "name": self._space.name,
            "verdict": verdict.value,
            "reason": reason,
            "outcome": outcome.value,
            "finished": cut_short is None,
            "cut_short": cut_short,
            "backend": scenario.backend,
            "backends": sorted(tally.backends),
            "nodes": scenario.topology.nodes,
            "ranks": scenario.topology.ranks,
            "transport": "none",
            "hosts": 0,
            "gpus": 0,
            "shared_gpus": False,
            **tally.ran,
            "host_trials": dict(tally.host_trials),
            "trials": tally.trials,
            "counts": dict(tally.counts),
            "dispatches": tally.dispatches,
            "findings": findings,
            "coverage": coverage,
            "drift": tally.drift(),
            "inconclusive": list(tally.inconclusive),
            "baseline": self.baseline,
            "baseline_path": self._plan.baseline and self._plan.baseline.location,
            "warnings": [*self.warnings, *tally.swaps],
            "seed": self._space.seed,
            "labels": self.labels,
            "started_at": self._started_at,
            "duration_s": round(self.elapsed_s, 3),
            "budget_s": self.budget_s,
            "max_trials": self.max_trials,
            "resumes": self._before.get("resumes", -1) + 1,
            "replay": shlex.join([*again, "--trials", str(max(1, tally.trials))]),
            "resume": shlex.join([*again, "--resume", *baseline]),
            "epstress_version": __version__,
        }

    def _judge(
        self, findings: list[dict[str, Any]], coverage: dict[str, Any], cut_short: str | None
    ) -> tuple[Verdict, str]:
        """By the first rule that applies."""
        trials, baseline = counted(self.tally.trials, "trial"), self.baseline or {}
        if findings:
            names = [finding["signature"] for finding in findings]
            listed = "; ".join(names[:_MAX_NAMED] + ["..."] * (len(names) > _MAX_NAMED))
            return Verdict.FAIL, f"{counted(len(findings), 'finding')} in {trials}: {listed}"
        if baseline.get("verdict") == Verdict.FAIL:
            return Verdict.FAIL, f"against the baseline: {baseline['reason']}"
        if cut_short is not None:
            return Verdict.INCONCLUSIVE, cut_short
        if not coverage["met"]:
            return (
                Verdict.INCONCLUSIVE,
                f"no finding, but too little was tried: {'; '.join(coverage['missed'])}",
            )
        if baseline and baseline["verdict"] != Verdict.PASS:
            return (
                Verdict.INCONCLUSIVE,
                f"no finding, but against the baseline: {baseline['reason']}",
            )
        return Verdict.PASS, f"no finding in {trials}" + ", and no regression" * bool(baseline)

    def _open(self) -> tuple[Folder, dict[str, Any]]:
        """The folder, and the verdict that an earlier driver left in it."""
        text, folder = self._plan.loaded.text, _folder_of(self._store)
        stored = folder.read(CAMPAIGN_NAME) if self._plan.resume else None
        if stored is None:
            if self._plan.resume and any(not name.startswith(".") for name in folder.files()):
                raise BadInput(f"{folder.location} has no {CAMPAIGN_NAME}, so it is not a soak")
            self._write(lambda: self._store.put(CAMPAIGN_NAME, text.encode()))
            return folder, {}
        if _values(stored) != _values(text.encode()):
            raise BadInput(
                f"{folder.location} is a soak of another campaign, or had other --set options. "
                f"To go on with its own: epstress soak {folder.location} --resume"
            )
        before = {} if folder.read(VERDICT_NAME) is None else folder.verdict
        if before.get("baseline_path") and self._plan.baseline is None:
            # Without it, a regression would turn into a pass.
            raise BadInput(
                f"{folder.location} was started with a baseline: "
                f"give --baseline {before['baseline_path']}"
            )
        if before.get("epstress_version", __version__) != __version__:
            self.warnings.append(f"the earlier trials ran on epstress {before['epstress_version']}")
        return folder, before

    def _put(self, document: dict[str, Any]) -> None:
        """The verdict goes last, so that it never speaks of what is not there."""
        self.ledger.flush()
        for name, render in (self._plan.renderers or {}).items():
            self._store.put(name, render(document))
        self._store.put(VERDICT_NAME, (json.dumps(document, indent=2) + "\n").encode())

    def _write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            raise BadInput(
                f"{self._store.location} cannot be written: {error.strerror or error}"
            ) from None


def _folder_of(store: Store) -> Folder:
    """An object store has no folder until something is in it."""
    place = place_of(store.as_out)
    return Folder(place, *place.open()) if isinstance(place, Uri) else Folder.at(store.as_out)


def _values(text: bytes) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None

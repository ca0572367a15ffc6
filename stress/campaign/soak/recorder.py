"""Counts a soak's trials, and keeps its verdict up to date."""

import math
import shlex
import time
from collections.abc import Iterator
from datetime import datetime, timezone

from stress import __version__
from stress.analysis.wording import counted
from stress.campaign.folder import TRIALS, CampaignFolder
from stress.campaign.soak.ledger import Entry, Ledger, TrialOutcome
from stress.campaign.soak.plan import EarlierSoak, SoakPlan, begin_or_resume
from stress.campaign.soak.totals import Tally
from stress.campaign.soak.unstored_findings import UnstoredFindings
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.history.records import FORMAT
from stress.history.results.base import WhatRan
from stress.history.results.outline import ResultOutline
from stress.history.results.soak import BaselineResult, SoakCoverage, SoakFinding, SoakResult
from stress.kinds import Outcome, Verdict
from stress.runner.folder import UNFINISHED
from stress.runner.run import Options

_MAX_NAMED = 3


class SoakRecorder:
    def __init__(self, plan: SoakPlan, options: Options, address: str | None) -> None:
        """Raises `BadInput`."""
        self._plan, self._space = plan, plan.loaded.space
        self._began_s = time.monotonic()
        self._earlier: EarlierSoak | None = None
        if not plan.resume:
            # Bad input leaves no folder behind.
            self._limits()
        self._writer = CampaignFolder(options, self._space.name, resume=plan.resume)
        self.run_id, self.folder = self._writer.run_id, self._writer.reader
        self._earlier = begin_or_resume(self._writer, plan, options.labels)
        self.budget_s, self.max_trials = self._limits()
        self.warnings = list(self._warnings())
        self._flags = ["--address", address] if address else []
        self._flags += ["--allow-commands"] * options.allow_commands
        self.labels, self._spent_s = options.labels, 0.0
        self._started_at = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        self.baseline: BaselineResult | None = None
        # A server's number of ranks, once a trial has found it.
        self.server_ranks: int | None = None
        self.ledger, self.tally = Ledger(self._writer), Tally(self._space)
        self._unstored = UnstoredFindings(self._writer, self.ledger.driver)
        self._is_kept = True
        self._take_over()

    def _take_over(self) -> None:
        self.ledger.claim()
        for entry in self.ledger.read():
            self.tally.add(entry)
            self._spent_s = entry.elapsed_s
        if (earlier := self._earlier) is not None:
            if self.tally.trials < earlier.trials:
                raise BadInput(f"{self.folder.location}: its ledger is incomplete")
            self.labels, self._started_at = earlier.labels | self.labels, earlier.started_at
            self._spent_s = max(self._spent_s, earlier.duration_s)
        self._unstored.take_over(self._plan.assume_killed)
        for entry in self._unstored.entries:
            self.tally.add_unstored(entry)
            self.warnings.append(f"an earlier driver could not store the finding of {entry.run_id}")
        self._put(self.result(UNFINISHED))

    @property
    def elapsed_s(self) -> float:
        return self._spent_s + time.monotonic() - self._began_s

    @property
    def is_resumed(self) -> bool:
        return self._earlier is not None or self.tally.trials > 0

    def trial_id(self, attempt: int = 1) -> str:
        """The next trial's id. Ids stay distinct when many soaks are queried together."""
        return f"{self.run_id[:110]}-{self.tally.trials:06d}" + f".{attempt}" * (attempt > 1)

    def as_if_ended(self) -> Folder:
        """The folder with a final verdict, for the comparison. The stored one must wait for it."""
        folder = self.folder.child()
        folder.verdict = self.result(None).as_json()
        return folder

    def make_room(self) -> None:
        """Make sure that the next trial's result can be stored. Raises `BadInput`."""
        self.ledger.check_claim()
        self._flush()
        self._writer.reserve_room()

    def close(self) -> None:
        self._writer.release_room()
        entries = self.ledger.unwritten_failures
        if not entries:
            self._unstored.close()
            return
        lost = "; ".join(
            dict.fromkeys(one.signature for entry in entries for one in entry.problems)
        )
        advice = (
            f"It is kept in {self._unstored.file}: do not resume this soak on another machine"
            if self._is_kept
            else "This machine could not keep it either: do not resume this soak"
        )
        self.warnings.append(f"the folder lacks what this driver found ({lost}). {advice}")

    def count(self, entry: Entry) -> None:
        self.ledger.check_claim()
        self.ledger.add(entry)
        self.tally.add(entry)

    def save(self, result: SoakResult) -> str | None:
        """Returns why the folder could not be written. The next call then writes what is left."""
        self.ledger.check_claim()
        try:
            self._put(result)
        except BadInput as error:
            return str(error)
        return None

    def result(self, cut_short: str | None) -> SoakResult:
        """The result so far. `cut_short` says why the soak has not finished."""
        tally, path, scenario = self.tally, self._writer.location, self._space.reference.scenario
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
        nothing = WhatRan(
            backend=scenario.backend_info.name, transport="none", hosts=0, gpus=0, shared_gpus=False
        )
        return SoakResult(
            format=FORMAT,
            type="soak",
            run_id=self.run_id,
            path=path,
            name=self._space.name,
            verdict=verdict,
            reason=reason,
            outcome=outcome.value,
            finished=cut_short is None,
            cut_short=cut_short,
            backends=sorted(tally.backends),
            nodes=scenario.topology.nodes,
            ranks=self.server_ranks or scenario.topology.ranks,
            **dict(tally.ran or nothing),
            versions=dict(tally.versions),
            host_trials=dict(tally.host_trials),
            host_swaps=tally.swaps,
            trials=tally.trials,
            counts=dict(tally.counts),
            dispatches=tally.dispatches,
            longest_life=tally.longest_life,
            findings=findings,
            injected=any(finding.injected for finding in findings),
            coverage=coverage,
            drift=tally.drift(),
            inconclusive=list(tally.inconclusive),
            unstored=list(self._unstored.doubts),
            baseline=self.baseline,
            baseline_path=self._plan.baseline.location if self._plan.baseline else None,
            warnings=[*self.warnings, *tally.warnings],
            seed=self._space.seed,
            labels=self.labels,
            started_at=self._started_at,
            duration_s=round(self.elapsed_s, 3),
            budget_s=self.budget_s,
            max_trials=self.max_trials,
            resumes=0 if self._earlier is None else self._earlier.resumes + 1,
            replay=shlex.join(
                [*again, "--trials", str(max(1, tally.trials - bool(tally.long_life)))]
            ),
            resume=shlex.join([*again, "--resume", *baseline]),
            epstress_version=__version__,
        )

    def _judge(
        self, findings: list[SoakFinding], coverage: SoakCoverage, cut_short: str | None
    ) -> tuple[Verdict, str]:
        """The verdict and its reason, by the first rule that applies."""
        trials, baseline = counted(self.tally.trials, "trial"), self.baseline
        if findings:
            names = [finding.signature for finding in findings]
            listed = "; ".join(names[:_MAX_NAMED] + ["..."] * (len(names) > _MAX_NAMED))
            return Verdict.FAIL, f"{counted(len(findings), 'finding')} in {trials}: {listed}"
        if baseline and baseline.verdict is Verdict.FAIL:
            return Verdict.FAIL, f"against the baseline: {baseline.reason}"
        if cut_short is not None:
            return Verdict.INCONCLUSIVE, cut_short
        if self._unstored.doubts:
            return Verdict.INCONCLUSIVE, f"no finding, but {self._unstored.doubts[0]}"
        if self.tally.mixed is not None:
            return Verdict.INCONCLUSIVE, f"no finding, but not in one build: {self.tally.mixed}"
        if (life := self.tally.long_life) and life.result is TrialOutcome.INCONCLUSIVE:
            return (
                Verdict.INCONCLUSIVE,
                f"no finding, but the long-life trial was inconclusive: {life.reason}",
            )
        if not coverage.met:
            return (
                Verdict.INCONCLUSIVE,
                f"no finding, but too little was tried: {coverage.missed[0]}",
            )
        if baseline and baseline.verdict != Verdict.PASS:
            return (
                Verdict.INCONCLUSIVE,
                f"no finding, but against the baseline: {baseline.reason}",
            )
        if unclear := self.tally.counts[TrialOutcome.INCONCLUSIVE.value]:
            trials += f" ({unclear:,} inconclusive)"
        reason = f"no finding in {trials}"
        if baseline:
            reason += f"; against the baseline, {baseline.reason}"
        samples = [self._space.reference, *self._plan.loaded.examples]
        if (every := max(trial.scenario.workload.check_every for trial in samples)) > 1:
            reason += f"; trials checked as few as 1 step in {every}"
        return Verdict.PASS, reason

    def _limits(self) -> tuple[float | None, int | None]:
        """The time and the trials that it may take: as given, as before, or the campaign's."""
        plan, earlier = self._plan, self._earlier
        if plan.duration_s or plan.trials:
            given = (plan.duration_s, plan.trials)
            before = given if earlier is None else (earlier.budget_s, earlier.max_trials)
            if any(new and new < (old or math.inf) for new, old in zip(given, before, strict=True)):
                raise BadInput(
                    f"{self._writer.location}: a resume may extend a soak, but not end it sooner "
                    "than it was meant to: leave --duration and --trials out, or raise them"
                )
            return plan.duration_s, plan.trials
        if earlier is not None:
            return earlier.budget_s, earlier.max_trials
        if self._space.soak.duration is None:
            raise BadInput("the campaign has no soak.duration: give --duration or --trials")
        return self._space.soak.duration, None

    def _warnings(self) -> Iterator[str]:
        yield from filter(None, [self._writer.warning])
        yield from self._plan.loaded.warnings
        if (baseline := self._plan.baseline) is not None:
            outline = baseline.result(ResultOutline)
            if (outline.type, outline.seed, outline.finished) != ("soak", self._space.seed, True):
                yield "the baseline is not a finished soak with this seed, so it may not compare"

    def _put(self, result: SoakResult) -> None:
        """The verdict is written last, so that it never counts a trial that the ledger lacks."""
        self._flush()
        for name, render in self._plan.renderers.items():
            self._writer.put(name, render(result))
        self._writer.save(result)

    def _flush(self) -> None:
        """A finding stays on this machine for as long as the ledger lacks it. Raises `BadInput`."""
        if not self.ledger.unwritten_failures:
            self.ledger.flush()
            return
        # This comes first, since a driver may be killed while it waits for a silent store.
        self._is_kept = self._unstored.keep(self.ledger.unwritten_failures)
        self.ledger.flush()
        self._unstored.keep([])

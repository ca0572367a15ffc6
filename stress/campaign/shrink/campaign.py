"""`shrink`: the smallest scenario that still has a run's failure, within a budget."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stress.analysis.signature import Signature, signature_of
from stress.analysis.trials import Trial, share
from stress.analysis.wording import counted
from stress.campaign.folder import TRIALS
from stress.campaign.series import CutShort, RunSeries, Session
from stress.campaign.settings import changes
from stress.campaign.shrink.search import Search, size_in_words, size_of
from stress.errors import BadInput
from stress.fields.steps import STEP_PHASES
from stress.history.reader import Folder
from stress.history.results.base import run_id_in
from stress.history.results.outline import ResultOutline
from stress.history.results.run import RunResult
from stress.history.results.series import ScenarioSize, ShrinkResult
from stress.kinds import FailureKind, Verdict
from stress.runner.folder import UNFINISHED
from stress.scenario.loading import load_scenario
from stress.scenario.schema import Expect, Scenario
from stress.scenario.topology import Require

_MAX_LISTED = 10
_CPU_WARMUP_S = 10.0


@dataclass(frozen=True, kw_only=True)
class Budget:
    duration_s: float = 1800.0
    runs: int = 500
    # The most runs of one scenario, if the failure is flaky.
    repeats: int = 20


@dataclass(frozen=True)
class Failed:
    """A run to shrink."""

    path: str
    scenario: Scenario
    signature: Signature
    # Where the search begins.
    start: Scenario

    @classmethod
    def read(cls, location: str, overrides: Sequence[str] = ()) -> "Failed":
        """A run, or a campaign with one finding. Raises `BadInput`."""
        folder = Folder.open(location)
        outline = folder.result(ResultOutline)
        if outline.type is not None:
            folder = _only_finding(folder, outline)
        result = folder.result(RunResult)
        signature = signature_of(result)
        if signature is None:
            said = f"{result.verdict}: {result.reason}"
            raise BadInput(f"{folder.location}: this run has no failure to keep ({said})")
        # `expect` and `require` name ranks and hosts that may be cut. The signature replaces them.
        loose = {"expect": Expect(), "require": Require()}
        scenario = load_scenario(folder.as_out, overrides).model_copy(update=loose)
        head_start = {
            key: value
            for key, value in _head_start(scenario, result, signature).items()
            if not any(override.startswith(key) for override in overrides)
        }
        return cls(folder.location, scenario, signature, scenario.model_copy(update=head_start))


def _head_start(scenario: Scenario, result: RunResult, signature: Signature) -> dict[str, Any]:
    # A fault that never fired was not the cause, and in a longer run could pass for it.
    fired = (fault.fired for fault in result.faults)
    updates: dict[str, Any] = {"faults": list(itertools.compress(scenario.faults, fired))}
    # A hang moves into warm-up as the scenario shrinks. That deadline allows for compiling
    # kernels, which CPU ranks do not do.
    if signature.kind == FailureKind.STALL and signature.phase in STEP_PHASES and not result.gpus:
        deadlines = scenario.deadlines
        warmup_s = min(deadlines.warmup, max(deadlines.step_s, _CPU_WARMUP_S))
        updates["deadlines"] = deadlines.model_copy(update={"warmup": warmup_s})
    return updates


def _only_finding(campaign: Folder, outline: ResultOutline) -> Folder:
    names = [
        run_id_in(finding.first_trial)
        for finding in outline.findings
        if finding.first_trial and finding.can_be_shrunk
    ]
    runs = [campaign.child(TRIALS, name) for name in names]
    if len(runs) == 1:
        return runs[0]
    found = f"{campaign.location}: this {outline.type} has"
    if not runs:
        raise BadInput(f"{found} no failure to shrink")
    lines = [
        f"  {run.location}  ({signature_of(run.result(RunResult))})" for run in runs[:_MAX_LISTED]
    ]
    raise BadInput("\n".join([f"{found} {len(runs)} findings. Shrink the run of one:", *lines]))


def shrink(failed: Failed, budget: Budget, session: Session) -> ShrinkResult:
    """Search for a smaller scenario. The folder always holds the smallest found so far."""
    return _Shrinking(failed, budget, session).run()


class _OverBudget(CutShort):
    pass


class _Shrinking:
    def __init__(self, failed: Failed, budget: Budget, session: Session) -> None:
        self._failed, self._budget = failed, budget
        self._series = RunSeries("shrink", [failed.start], session)
        self._search = Search(failed.start, failed.signature, budget.repeats, self._run)

    def run(self) -> ShrinkResult:
        self._save(CutShort(UNFINISHED))
        try:
            for _ in self._search.steps():
                self._save(CutShort(UNFINISHED))
        except CutShort as why:
            return self._save(why)
        return self._save(None)

    def _run(self, scenario: Scenario, note: str) -> Trial:
        series, budget = self._series, self._budget
        if len(series.trials) >= budget.runs:
            raise _OverBudget(f"the budget of {counted(budget.runs, 'run')} ran out")
        # The first run also starts Ray, so it is no measure of the next.
        next_s = series.trials[-1].duration_s if len(series.trials) > 1 else 0.0
        if series.trials and series.elapsed_s + next_s > budget.duration_s:
            raise _OverBudget(f"the budget of {budget.duration_s:g} s ran out")
        # What a library prints long after a stall is evidence, and no part of the signature.
        deadlines = scenario.deadlines.model_copy(update={"linger": 0.0})
        return series.run(scenario.model_copy(update={"deadlines": deadlines}), note)

    def _save(self, cut_short: CutShort | None) -> ShrinkResult:
        search, series = self._search, self._series
        best = search.path[-1] if search.path else search.original
        unwritten = series.put_scenario(best.scenario)
        # A smaller scenario that was seen to fail is a result, even if it is not the smallest.
        has_result = cut_short is None or (isinstance(cut_short, _OverBudget) and search.path[1:])
        passed = best.hits and has_result and not unwritten
        result = ShrinkResult(
            **series.shared_fields(),
            verdict=Verdict.PASS if passed else Verdict.INCONCLUSIVE,
            reason="; ".join(filter(None, (self._outcome(), str(cut_short or ""), unwritten))),
            finished=cut_short is None,
            source=self._failed.path,
            looked_for=self._failed.signature.stored(),
            scenario=series.scenario_path,
            replay=series.replay,
            before=ScenarioSize(**size_of(self._failed.scenario)),
            after=ScenarioSize(**size_of(best.scenario)),
            flaky=search.flaky,
            injected=any(trial.injected for trial in best.hits),
            reproduced=len(best.hits),
            counted=best.runs,
            rate=share(len(best.hits), best.runs),
            example=best.hits[-1].path if best.hits else None,
            did_not_matter=changes(self._failed.scenario, best.scenario),
            needed=search.needed,
        )
        return series.save(result)

    def _outcome(self) -> str | None:
        search, signature = self._search, self._failed.signature
        best = search.path[-1] if search.path else search.original
        if best.hits:
            how = "injected" if any(trial.injected for trial in best.hits) else "reproduced"
            times = f"{how} {len(best.hits)} of {best.runs}"
            size = "no smaller scenario found than " * (best is search.original)
            return f"{signature} with {size}{size_in_words(best.scenario)} ({times})"
        if best.runs:
            others = sorted({str(trial.signature) for trial in best.trials if trial.signature})
            instead = f", which had {', '.join(others)}" if others else ""
            return f"{signature} did not come back in {counted(best.runs, 'run')}{instead}"
        return f"nothing was tried: {best.trials[-1].reason}" if best.trials else None

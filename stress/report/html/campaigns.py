"""What the pages of `run --repeat`, `sweep`, `shrink`, `isolate` and `compare` show."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from stress.analysis.signature import Signature
from stress.analysis.wording import NOTHING_LEARNT, counted
from stress.history.reader import Folder
from stress.history.results.base import run_id_in
from stress.history.results.compare import CompareResult
from stress.history.results.isolate import IsolateResult, IsolateTrial
from stress.history.results.series import (
    Figure,
    RepeatResult,
    SeriesFinding,
    ShrinkResult,
    SweepResult,
)
from stress.kinds import Verdict
from stress.report.html.facts import EXCHANGE_VARIABLE, scenario_text
from stress.report.html.run import MAX_DRAWN, trial_incident
from stress.report.terminal.compare import CHANGES, failure_lines
from stress.report.terminal.isolate import hosts_in_words, labelled_findings
from stress.report.terminal.series import finding_in_words, number, ran_in_words, with_interval
from stress.report.terminal.shrink import before_and_after
from stress.report.terminal.sweep import effects_in_words, times_shown

# The templates use the same words as the terminal.
WORDING = {
    "NOTHING_LEARNT": NOTHING_LEARNT,
    "before_and_after": before_and_after,
    "failure_lines": failure_lines,
    "finding_in_words": finding_in_words,
    "hosts_in_words": hosts_in_words,
    "number": number,
    "ran_in_words": ran_in_words,
    "run_id_in": run_id_in,
    "signature": Signature.from_stored,
    "with_interval": with_interval,
}
_MAX_HOSTS_IN_GRID = 128
# By `injected`. Where that is not known, a failure may not be called reproduced.
_HOW_IT_CAME = {True: "injected", False: "reproduced", None: "seen"}


@dataclass(frozen=True)
class GridCell:
    """One host alone, or one pair, in `isolate`'s grid."""

    # drain, suspect, untested, failed or clean.
    state: str
    # The fastest of its tries.
    step_s: float | None
    tries: int


def repeat_content(folder: Folder, result: RepeatResult) -> dict[str, Any]:
    if not result.counted:
        headline = "No run gave a result"
    elif result.reproduced:
        how = _HOW_IT_CAME[result.injected].capitalize()
        headline = f"{how} in {result.reproduced:,} of {counted(result.counted, 'run')}"
    else:
        what = "Not reproduced" if result.findings or result.looked_for else "No failure"
        headline = f"{what} in {counted(result.counted, 'run')}"
    return {"headline": headline, **_series_content(folder, result.findings)}


def sweep_content(folder: Folder, result: SweepResult) -> dict[str, Any]:
    if result.causes:
        headline = f"Failures depend on {', '.join(result.causes)}"
    elif result.distinguishable:
        headline = "The arms differ"
    else:
        headline = "The arms cannot be told apart" if result.effects else "Nothing was compared"
    return {
        "headline": headline,
        "effects": effects_in_words(result.effects),
        # The bars of one metric share a scale.
        "longest_us": {
            metric: _largest(arm.speed.get(metric) for arm in result.arms)
            for metric in times_shown(result.arms)
        },
        **_series_content(folder, result.findings),
    }


def shrink_content(folder: Folder, result: ShrinkResult) -> dict[str, Any]:
    if not result.reproduced:
        headline = "The failure did not come back" if result.counted else "No run gave a result"
    elif result.did_not_matter:
        after = result.after
        counts = (("rank", after.ranks), ("step", after.steps), ("request", after.requests))
        sizes = ", ".join(counted(count, noun) for noun, count in counts if count)
        headline = f"Down to {sizes} and {counted(after.faults, 'fault')}"
    else:
        headline = "No smaller scenario was found"
    examples = [run_id_in(result.example)] if result.example else []
    return {
        "headline": headline,
        "how": _HOW_IT_CAME[result.injected],
        "drawn": [trial_incident(folder, one, result.looked_for.kind) for one in examples],
        "scenario": scenario_text(folder),
    }


def isolate_content(result: IsolateResult) -> dict[str, Any]:
    findings = labelled_findings(result)
    if result.drain:
        names = " and ".join(" ↔ ".join(finding.hosts) for finding in result.drain[:2])
        headline = f"Drain {names}" + (
            f" and {len(result.drain) - 2} more" * bool(result.drain[2:])
        )
    elif result.suspects:
        headline = "There were failures, but no culprit"
    else:
        headline = (
            "Nothing to drain"
            if result.verdict is Verdict.PASS
            else "Some hosts or links are not cleared"
        )
    labels = {frozenset(finding.hosts): label for label, finding in findings}
    tries = defaultdict(list)
    for trial in result.trials:
        tries[frozenset(trial.hosts)].append(trial)
    cells = {group: _cell(trials, labels.get(group)) for group, trials in tries.items()}
    hosts = result.hosts if len(result.hosts) <= _MAX_HOSTS_IN_GRID else []
    return {
        "headline": headline,
        "findings": findings,
        "grid": [[cells.get(frozenset((one, other))) for other in hosts] for one in hosts],
    }


def compare_content(result: CompareResult) -> dict[str, Any]:
    headline = {
        Verdict.PASS: "No regression",
        Verdict.FAIL: counted(len(result.regressions), "regression"),
        Verdict.INCONCLUSIVE: "A regression cannot be ruled out",
    }[result.verdict]
    times = sorted([*result.speed, *result.tails], key=lambda one: one.scenario)
    # One wide interval must not squeeze the other bars, so the scale goes by the estimates.
    reach = 1.5 * max([result.threshold, *(abs(one.change) for one in times)])
    shown = [d for d in result.differences if d.section != "env" or EXCHANGE_VARIABLE.match(d.key)]
    return {
        "headline": headline,
        "times": times,
        "reach": reach,
        "changes": CHANGES,
        "differences": shown,
    }


def _series_content(folder: Folder, findings: Sequence[SeriesFinding]) -> dict[str, Any]:
    drawn = [
        trial_incident(folder, run_id_in(finding.first_trial), finding.signature.kind)
        for finding in findings[:MAX_DRAWN]
    ]
    return {"drawn": drawn, "scenario": scenario_text(folder)}


def _largest(figures: Iterable[Figure | None]) -> float:
    return 1.25 * max((figure.value for figure in figures if figure), default=1.0)


def _cell(trials: Sequence[IsolateTrial], label: str | None) -> GridCell:
    """Only the result's own lists make a cell `drain` or `suspect`. A page adds no blame."""
    passed = {trial.passed for trial in trials}
    seen = "failed" if False in passed else "clean" if True in passed else "untested"
    step_s = min((trial.step_s for trial in trials if trial.step_s), default=None)
    return GridCell(label or seen, step_s, len(trials))

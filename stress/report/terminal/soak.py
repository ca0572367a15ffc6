"""A soak's verdict, for a terminal."""

import itertools
from collections.abc import Iterator

from rich.console import Console

from stress.analysis.drift import Metric
from stress.analysis.wording import counted, shape_of
from stress.history.results.soak import (
    CoveredValue,
    DriftResult,
    SoakCoverage,
    SoakFinding,
    SoakResult,
)
from stress.report.terminal.series import View, where_in_words

_MAX_MESSAGE_CHARACTERS = 400
# Fewer trials share values by chance.
_MIN_TRIALS_IN_COMMON = 3


def print_soak(result: SoakResult, console: Console) -> None:
    view = View(result, console)
    view.headline(result.name)
    for label, style, lines in _sections(result):
        view.lines(label, lines, style)
    view.lines("warning", result.warnings, "yellow")
    view.lines("results", [result.path])
    view.lines("resume", [] if result.finished else [result.resume])


def finding_lines(finding: SoakFinding) -> list[str]:
    after = f", {finding.after_lethal:,} of them just after a lethal fault" * bool(
        finding.after_lethal
    )
    message, injected = finding.message, ", injected" * finding.injected
    lines = [
        f"{finding.signature}{injected}: in {counted(finding.count, 'trial')}{after}; "
        f"first in {finding.first_trial}",
        message[:_MAX_MESSAGE_CHARACTERS] + "..." * (len(message) > _MAX_MESSAGE_CHARACTERS),
    ]
    if finding.common and finding.count >= _MIN_TRIALS_IN_COMMON:
        lines.append("always with " + ", ".join(f"{k} = {v}" for k, v in finding.common.items()))
    return lines + [command for command in (finding.replay, finding.shrink) if command]


def longest_life_lines(result: SoakResult) -> list[str]:
    if (life := result.longest_life) is None:
        return []
    calls = f"{life.dispatches:,} dispatches and as many combines"
    return [f"one set of ranks made {calls}, in {life.duration_s:,.0f} s ({life.trial})"]


def drift_in_words(row: DriftResult) -> str:
    if row.why or row.first is None or row.last is None:
        return f"not judged: {row.why}"
    first, last = map(Metric(row.metric).spelled, (row.first, row.last))
    return f"{row.state}: {first}, then {last}"


def _sections(result: SoakResult) -> Iterator[tuple[str, str, list[str]]]:
    if result.trials:
        yield "ran", "dim", _ran(result)
        yield "longest", "dim", longest_life_lines(result)
        yield "coverage", "dim", _coverage(result.coverage)
        yield "missed", "yellow", result.coverage.missed if result.finished else []
        yield "drift", "dim", _drift(result.drift)
    for finding in result.findings:
        yield "finding", "bold red", finding_lines(finding)
    yield (
        "unclear",
        "yellow",
        [f"{one.trial}: {one.reason}" for one in result.inconclusive[:3]],
    )
    if baseline := result.baseline:
        yield "baseline", "dim", [f"{baseline.verdict}: {baseline.reason}"]
    if result.cut_short not in (None, result.reason):
        yield "stopped", "yellow", [result.cut_short]


def _ran(result: SoakResult) -> list[str]:
    shape = shape_of(result.nodes, result.ranks)
    counts = ", ".join(f"{count:,} {word}" for word, count in result.counts.items() if count)
    dispatches = f" and {result.dispatches:,} dispatches" * bool(result.dispatches)
    resumed = f", resumed {counted(result.resumes, 'time')}" * bool(result.resumes)
    return [
        ", ".join(result.backends) + where_in_words(result, f"{shape}, "),
        f"{counted(result.trials, 'trial')} ({counts}){dispatches} "
        f"in {result.duration_s:,.0f} s{resumed}",
    ]


def _coverage(coverage: SoakCoverage) -> list[str]:
    lines = [
        f"{coverage.values_tried} of {coverage.values_possible} values and "
        f"{coverage.pairs_tried:,} of {coverage.pairs_possible:,} pairs; each value's trials:"
    ]
    width = max((len(row.axis) for row in coverage.table), default=0)
    for axis, rows in itertools.groupby(coverage.table, lambda row: row.axis):
        lines.append(f"{axis:{width}}  {', '.join(map(_tried, rows))}")
    return lines if coverage.table else ["only the seed was varied"]


def _tried(row: CoveredValue) -> str:
    failed = f", {row.failed:,} failed" * bool(row.failed)
    count = f"{row.trials:,}{failed}" if row.trials else "NOT TRIED"
    return f"{row.value} ({'skipped' if row.skipped else count})"


def _drift(rows: list[DriftResult]) -> list[str]:
    """A metric that was judged nowhere takes one line."""
    judged = {row.metric for row in rows if not row.why}
    lines: dict[str, str] = {}
    for row in rows:
        name = f"{row.metric} of {row.of}" if row.metric in judged else row.metric
        lines.setdefault(name, f"{name}, {drift_in_words(row)}")
    return list(lines.values())

"""A comparison of two builds, for a terminal."""

from rich.console import Console

from stress.history.results.compare import (
    BothMeans,
    CompareResult,
    FailureChange,
    JudgedTime,
    SetupDifference,
)
from stress.report.terminal.series import View, number, ran_in_words

# For each kind of change in a failure: its label, its colour and a remark.
CHANGES = {
    "new": ("new", "red", ""),
    "worse": ("worse", "red", ""),
    "untried": ("untried", "yellow", "; only in scenarios that BASE did not run"),
    "spread": ("spread", "yellow", "; also in a scenario that BASE ran without it"),
    "reworded": ("reworded", "yellow", "; in other words than before"),
    "known": ("known", "dim", ""),
    "not_retried": ("unknown", "dim", "; only in scenarios that NEW did not run"),
    "fixed": ("fixed", "green", ""),
}
_MAX_DIFFERENCES, _MAX_VALUE_CHARACTERS = 20, 70
_MAX_MESSAGE_CHARACTERS = 400


def print_comparison(result: CompareResult, console: Console) -> None:
    view = View(result, console)
    view.headline()
    for label, side in (("BASE", result.base), ("NEW", result.new)):
        ran = f": {ran_in_words(side, side.runs)}" if side.runs else ""
        view.lines(label, [side.path + ran])
    for failure in result.failures:
        label, style, _ = CHANGES[failure.change]
        view.lines(label, failure_lines(failure), style)
    if result.speed:
        view.table("speed", _speed_rows(result))
    view.lines("limit", [limit.said for limit in result.limits])
    view.lines("differs", _differences(result.differences))
    doubts = [doubt for doubt in result.doubts if doubt != result.reason]
    view.lines("doubt", doubts, "yellow")
    view.footer()


def failure_lines(failure: FailureChange) -> list[str]:
    remark = CHANGES[failure.change][2]
    return [_failure(failure) + remark, *_messages(failure), failure.path]


def _failure(failure: FailureChange) -> str:
    base, new = failure.base, failure.new
    if not base.count and not new.count:
        return failure.title
    counts = f"{base.count} of {base.runs} runs before, {new.count} of {new.runs} now"
    is_open = failure.change == "fixed" and not failure.significant
    return f"{failure.title}: {counts}{', too few to rule out luck' if is_open else ''}"


def _messages(failure: FailureChange) -> list[str]:
    now, before = failure.message, failure.base_message
    said = [f"before: {before}", f"now: {now}"] if failure.change == "reworded" else [now]
    return [message[:_MAX_MESSAGE_CHARACTERS] for message in said if message]


def _speed_rows(result: CompareResult) -> list[tuple[str, ...]]:
    change = f"change ({result.confidence * 100:g}% bounds)"
    rows: list[tuple[str, ...]] = [("", "", "us", "GB/s", change, "runs", "")]
    changes = sorted([*result.speed, *result.tails], key=lambda one: one.scenario)
    for one in changes:
        low, high = one.interval
        rows.append(
            (
                one.scenario,
                one.metric.removesuffix("_us").replace("_", " "),
                _before_and_after(one),
                _before_and_after(one.gb_per_s),
                f"{one.change:+.1%} ({low:+.0%} to {high:+.0%})",
                f"{one.runs.base}, {one.runs.new}{' in turns' * one.in_turns}",
                one.judgement,
            )
        )
    several = len({one.scenario for one in changes}) > 1
    return rows if several else [row[1:] for row in rows]


def _before_and_after(pair: BothMeans | JudgedTime | None) -> str:
    return "-" if pair is None else f"{number(pair.base)} -> {number(pair.new)}"


def _differences(differences: list[SetupDifference]) -> list[str]:
    lines = [
        f"{one.section} {one.key}: {_values(one.base)} -> {_values(one.new)}"
        for one in differences[:_MAX_DIFFERENCES]
    ]
    more = len(differences) - len(lines)
    return [*lines, f"and {more} more, in --json"] if more else lines


def _values(values: list[str]) -> str:
    text = ", ".join(values) if values else "(none)"
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."

"""A soak's verdict, for a terminal."""

import itertools
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from stress.analysis.drift import Metric
from stress.analysis.wording import counted, shape_of
from stress.report.series import View

_MAX_MESSAGE_CHARACTERS = 400
# Fewer trials share values by chance.
_MIN_TRIALS_IN_COMMON = 3


def print_soak(document: dict[str, Any], console: Console) -> None:
    view = View(document, console)
    view.headline()
    for label, style, lines in _sections(document):
        view.lines(label, lines, style)
    view.lines("warning", document["warnings"], "yellow")
    view.lines("results", [document["path"]])
    view.lines("resume", [] if document["finished"] else [document["resume"]])


def finding_lines(finding: dict[str, Any]) -> list[str]:
    after = f", {finding['after_lethal']:,} of them just after a lethal fault" * bool(
        finding["after_lethal"]
    )
    message, injected = finding["message"], ", injected" * bool(finding.get("injected"))
    lines = [
        f"{finding['signature']}{injected}: in {counted(finding['count'], 'trial')}{after}; "
        f"first in {finding['first_trial']}",
        message[:_MAX_MESSAGE_CHARACTERS] + "..." * (len(message) > _MAX_MESSAGE_CHARACTERS),
    ]
    if finding["common"] and finding["count"] >= _MIN_TRIALS_IN_COMMON:
        lines.append("always with " + ", ".join(f"{k} = {v}" for k, v in finding["common"].items()))
    return lines + [command for command in (finding["replay"], finding["shrink"]) if command]


def drift_in_words(row: dict[str, Any]) -> str:
    if row["why"]:
        return f"not judged: {row['why']}"
    first, last = (Metric(row["metric"]).spelled(row[key]) for key in ("first", "last"))
    return f"{row['state']}: {first}, then {last}"


def _sections(document: dict[str, Any]) -> Iterator[tuple[str, str, list[str]]]:
    if document["trials"]:
        yield "ran", "dim", _ran(document)
        yield "coverage", "dim", _coverage(document["coverage"])
        yield "missed", "yellow", document["coverage"]["missed"] if document["finished"] else []
        yield "drift", "dim", _drift(document["drift"])
    for finding in document["findings"]:
        yield "finding", "bold red", finding_lines(finding)
    yield (
        "unclear",
        "yellow",
        [f"{one['trial']}: {one['reason']}" for one in document["inconclusive"][:3]],
    )
    if baseline := document["baseline"]:
        yield "baseline", "dim", [f"{baseline['verdict']}: {baseline['reason']}"]
    if document["cut_short"] not in (None, document["reason"]):
        yield "stopped", "yellow", [document["cut_short"]]


def _ran(document: dict[str, Any]) -> list[str]:
    gpus = counted(document["gpus"], "shared GPU" if document["shared_gpus"] else "GPU")
    shape = shape_of(document["nodes"], document["ranks"])
    counts = ", ".join(f"{count:,} {word}" for word, count in document["counts"].items() if count)
    resumed = f", resumed {counted(document['resumes'], 'time')}" * bool(document["resumes"])
    return [
        f"{', '.join(document['backends'])} over {document['transport']}, {shape}, "
        f"on {counted(document['hosts'], 'host')} and {gpus}",
        f"{counted(document['trials'], 'trial')} ({counts}) and {document['dispatches']:,} "
        f"dispatches in {document['duration_s']:,.0f} s{resumed}",
    ]


def _coverage(coverage: dict[str, Any]) -> list[str]:
    lines = [
        f"{coverage['values_tried']} of {coverage['values_possible']} values and "
        f"{coverage['pairs_tried']:,} of {coverage['pairs_possible']:,} pairs; each value's trials:"
    ]
    width = max((len(row["axis"]) for row in coverage["table"]), default=0)
    for axis, rows in itertools.groupby(coverage["table"], lambda row: row["axis"]):
        lines.append(f"{axis:{width}}  {', '.join(map(_tried, rows))}")
    return lines if coverage["table"] else ["only the seed was varied"]


def _tried(row: dict[str, Any]) -> str:
    failed = f", {row['failed']:,} failed" * bool(row["failed"])
    count = f"{row['trials']:,}{failed}" if row["trials"] else "NOT TRIED"
    return f"{row['value']} ({'skipped' if row['skipped'] else count})"


def _drift(rows: list[dict[str, Any]]) -> list[str]:
    """A metric that was judged nowhere takes one line."""
    judged = {row["metric"] for row in rows if not row["why"]}
    lines: dict[str, str] = {}
    for row in rows:
        name = f"{row['metric']} of {row['of']}" if row["metric"] in judged else row["metric"]
        lines.setdefault(name, f"{name}, {drift_in_words(row)}")
    return list(lines.values())

"""The page of a soak: its findings, with the first of them drawn, and what it covered."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from stress.analysis.wording import counted
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.kinds import Verdict
from stress.report.page import facts, style
from stress.report.page.run import incident
from stress.report.page.style import Chart, lasting, plain
from stress.report.results import Result, result_in
from stress.report.soak import drift_in_words
from stress.report.view.run import Run
from stress.report.view.waiting import Waiting

MAX_DRAWN, MAX_DRIFTS = 3, 6
_BINS = 80
_RESULTS = {
    "failed": style.RED,
    "inconclusive": "#e0a526",
    "contained": "#3b78c9",
    "clean": "#a9cdb5",
}
_SCALES = {"bytes": ("MiB", 2**20), "us": ("µs", 1)}


def soak_content(result: Result) -> dict[str, Any]:
    document, entries = result.document, list(_ledger(result.folder))
    findings = [
        finding | (_drawn(result.folder, finding) if index < MAX_DRAWN else {})
        for index, finding in enumerate(document["findings"])
    ]
    axes = defaultdict(list)
    for cell in document["coverage"]["table"]:
        axes[cell["axis"]].append(cell)
    varied = {axis for axis, cells in axes.items() if sum(bool(c["trials"]) for c in cells) > 1}
    for finding in findings:
        finding["common"] = {k: v for k, v in finding["common"].items() if k in varied}
    drifts = _telling_first([drift for drift in document["drift"] if drift["series"]])
    unmeasured = [_drift(drift) for drift in document["drift"] if not drift["series"]]
    regressions = _regressions(document)
    return {
        "headline": _headline(document, bool(regressions)),
        "regressions": regressions,
        "findings": findings,
        "trials": _trials(entries),
        "axes": axes,
        "environment": facts.environment(_ranks_of_a_trial(result.folder, entries)),
        "drifts": [_drift(drift) for drift in drifts[:MAX_DRIFTS]],
        "unmeasured": unmeasured[:MAX_DRIFTS],
        "drifts_left_out": len(drifts[MAX_DRIFTS:] + unmeasured[MAX_DRIFTS:]),
    }


def _regressions(document: dict[str, Any]) -> list[str]:
    baseline = document.get("baseline") or {}
    if baseline.get("verdict") != Verdict.FAIL:
        return []
    return list(baseline.get("regressions") or [baseline["reason"]])


def _headline(document: dict[str, Any], has_regressed: bool) -> str:
    findings, trials = document["findings"], counted(document["trials"], "trial")
    if not findings:
        return "Regression against the baseline" if has_regressed else f"No finding in {trials}"
    said = f"{counted(len(findings), 'finding')} in {trials}"
    return f"{said}, and a regression against the baseline" if has_regressed else said


def _drawn(folder: Folder, finding: dict[str, Any]) -> dict[str, Any]:
    if not finding.get("first_trial"):
        return {}
    try:
        run = Run(result_in(folder.child("trials", finding["first_trial"])))
        # Otherwise the trial's culprit is the fault that it was given, and not what was found.
        if (run.failure or {}).get("kind") != finding["kind"]:
            return {}
        return {"incident": incident(run, Waiting(run))}
    except BadInput as error:
        return {"unread": str(error)}


def _ledger(folder: Folder) -> Iterator[dict[str, Any]]:
    """Without the samples, which grow with the nodes."""
    for name in (name for name in folder.files("ledger") if name.endswith(".jsonl")):
        for line in filter(bytes.strip, (folder.read(name) or b"").split(b"\n")):
            try:
                entry = json.loads(line)
                yield {key: entry[key] for key in ("run_id", "result", "elapsed_s")}
            except (ValueError, KeyError, TypeError):
                folder.note_damage(name, f"{folder.child(name).location}: a line is damaged")


def _telling_first(drifts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those that drifted, and then each metric in turn."""
    turns: Counter[str] = Counter()
    keys = []
    for drift in drifts:
        turns[drift["metric"]] += 1
        keys.append((drift["state"] != "drifted", turns[drift["metric"]]))
    return [drifts[index] for index in sorted(range(len(drifts)), key=keys.__getitem__)]


def _ranks_of_a_trial(folder: Folder, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    names = [entry["run_id"] for entry in entries if entry["result"] == "clean"] or [
        entry["run_id"] for entry in entries
    ]
    return folder.child("trials", names[0]).table("ranks").to_pylist() if names else []


def _trials(entries: list[dict[str, Any]]) -> Chart:
    title = "Trials over time"
    if not entries:
        return Chart("trials", title, ["No trial has ended."])
    end_s = max(entry["elapsed_s"] for entry in entries) or 1.0
    edges = np.linspace(0, end_s, min(_BINS, max(10, len(entries))) + 1)
    unit, size = ("s", 1) if end_s < 600 else ("min", 60) if end_s < 36_000 else ("h", 3600)
    data: list[style.Json] = []
    for name, color in _RESULTS.items():
        times_s = [entry["elapsed_s"] for entry in entries if entry["result"] == name]
        data.append(
            {"type": "bar", "name": f"{name}: {len(times_s):,}", "marker": {"color": color}}
            | {"x": ((edges[1:] + edges[:-1]) / 2 / size).tolist()}
            | {"y": np.histogram(times_s, edges)[0].tolist()}
            | {"hovertemplate": f"%{{y}} {name}<extra></extra>"}
        )
    # Left alone, the ticks would stand at the middles of the bars.
    decade = 10 ** math.floor(math.log10(end_s / size))
    ticks = {"tick0": 0, "dtick": decade if end_s / size > 4 * decade else decade / 2}
    tallest = int(np.sum([bars["y"] for bars in data], axis=0).max())
    figure = style.figure(
        data,
        200,
        barmode="stack",
        bargap=0.12,
        showlegend=True,
        legend={"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        xaxis=style.axis("into the soak", ticksuffix=f" {unit}", showgrid=False, **ticks),
        yaxis=style.axis("trials", dtick=math.ceil(tallest / 4)),
    )
    notes = [
        f"By when they ended, {lasting(edges[1])} to a bar.",
        "A contained trial had a lethal fault injected, and handled it as it should.",
    ]
    return Chart("trials", title, notes, figure)


def _drift(drift: dict[str, Any]) -> Chart:
    title = " of ".join(
        filter(None, (drift["metric"].replace("_", " ").replace("gpu", "GPU"), drift["of"]))
    )
    notes = [drift_in_words(drift)]
    if not drift["series"]:
        return Chart("drift", title, notes)
    unit, size = _SCALES.get(drift["unit"], (plain(drift["unit"]), 1))
    color = {"drifted": style.RED, "flat": "#3b78c9"}.get(drift["state"], style.STAGE_COLOR)
    line = {"type": "scatter", "mode": "lines+markers", "line": {"color": color}}
    line |= {"x": [time_s for time_s, _ in drift["series"]], "marker": {"size": 4}}
    values = [value / size for _, value in drift["series"]]
    figure = style.figure(
        [line | {"y": values, "hovertemplate": "%{y:,.4~r} at %{x:,.0f} s<extra></extra>"}],
        170,
        xaxis=style.axis("seconds into the soak"),
        yaxis=style.axis(unit, range=[0, 1.15 * max(values) or 1]),
    )
    return Chart("drift", title, notes, figure, timed=drift["metric"] == "latency")

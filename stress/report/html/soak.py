"""The page of a soak: its findings, with the first of them drawn, and what it covered."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from stress.analysis.wording import counted
from stress.history.reader import Folder
from stress.history.results.soak import DriftResult, SoakResult
from stress.kinds import Verdict
from stress.report.html import facts, style
from stress.report.html.run import MAX_DRAWN, trial_incident
from stress.report.html.style import Chart, lasting, plain
from stress.report.terminal.soak import drift_in_words

MAX_DRIFTS = 6
_BINS = 80
_RESULTS = {
    "failed": style.RED,
    "inconclusive": "#e0a526",
    "contained": "#3b78c9",
    "clean": "#a9cdb5",
}
_SCALES = {"bytes": ("MiB", 2**20), "us": ("µs", 1)}


def soak_content(folder: Folder, result: SoakResult) -> dict[str, Any]:
    entries = list(_ledger(folder))
    axes = defaultdict(list)
    for cell in result.coverage.table:
        axes[cell.axis].append(cell)
    varied = {axis for axis, cells in axes.items() if sum(bool(c.trials) for c in cells) > 1}
    findings = [
        one.model_copy(update={"common": {k: v for k, v in one.common.items() if k in varied}})
        for one in result.findings
    ]
    drifts = _drifted_first([drift for drift in result.drift if drift.series])
    unmeasured = [_drift(drift) for drift in result.drift if not drift.series]
    regressions = _regressions(result)
    return {
        "headline": _headline(result, bool(regressions)),
        "regressions": regressions,
        "findings": findings,
        "drawn": [
            trial_incident(folder, one.first_trial, one.kind) for one in findings[:MAX_DRAWN]
        ],
        "trials": _trials(entries),
        "axes": axes,
        "environment": facts.environment(_ranks_of_a_trial(folder, entries)),
        "drifts": [_drift(drift) for drift in drifts[:MAX_DRIFTS]],
        "unmeasured": unmeasured[:MAX_DRIFTS],
        "drifts_left_out": len(drifts[MAX_DRIFTS:] + unmeasured[MAX_DRIFTS:]),
    }


def _regressions(result: SoakResult) -> list[str]:
    baseline = result.baseline
    if baseline is None or baseline.verdict is not Verdict.FAIL:
        return []
    return baseline.regressions or [baseline.reason]


def _headline(result: SoakResult, has_regressed: bool) -> str:
    findings, trials = result.findings, counted(result.trials, "trial")
    if not findings:
        return "Regression against the baseline" if has_regressed else f"No finding in {trials}"
    said = f"{counted(len(findings), 'finding')} in {trials}"
    return f"{said}, and a regression against the baseline" if has_regressed else said


def _ledger(folder: Folder) -> Iterator[dict[str, Any]]:
    """Each trial's id, outcome and time. The samples are left out to save memory."""
    for name in (name for name in folder.files("ledger") if name.endswith(".jsonl")):
        for line in filter(bytes.strip, (folder.read(name) or b"").split(b"\n")):
            try:
                entry = json.loads(line)
                yield {key: entry[key] for key in ("run_id", "result", "elapsed_s")}
            except (ValueError, KeyError, TypeError):
                folder.note_damage(name, f"{folder.child(name).location}: a line is damaged")


def _drifted_first(drifts: list[DriftResult]) -> list[DriftResult]:
    """Those that drifted, and then each metric in turn."""
    turns: Counter[str] = Counter()
    keys = []
    for drift in drifts:
        turns[drift.metric] += 1
        keys.append((drift.state != "drifted", turns[drift.metric]))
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


def _drift(drift: DriftResult) -> Chart:
    title = " of ".join(
        filter(None, (drift.metric.replace("_", " ").replace("gpu", "GPU"), drift.of))
    )
    notes = [drift_in_words(drift)]
    if not drift.series:
        return Chart("drift", title, notes)
    unit, size = _SCALES.get(drift.unit, (plain(drift.unit), 1))
    color = {"drifted": style.RED, "flat": "#3b78c9"}.get(drift.state, style.STAGE_COLOR)
    line: style.Json = {"type": "scatter", "mode": "lines+markers", "line": {"color": color}}
    line |= {"x": [time_s for time_s, _ in drift.series], "marker": {"size": 4}}
    values = [value / size for _, value in drift.series]
    figure = style.figure(
        [line | {"y": values, "hovertemplate": "%{y:,.4~r} at %{x:,.0f} s<extra></extra>"}],
        170,
        xaxis=style.axis("seconds into the soak"),
        yaxis=style.axis(unit, range=[0, 1.15 * max(values) or 1]),
    )
    return Chart("drift", title, notes, figure, timed=drift.metric == "latency")

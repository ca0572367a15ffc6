"""Call times over the whole run."""

import numpy as np

from stress.report.html import style
from stress.report.html.style import Chart, Json, lasting, numbers
from stress.report.view.run import RunView
from stress.report.view.windows import median_rank

_TITLE = "Latency over time"
_LINES = (("p50", "solid", 2.2), ("p99", "dash", 1.4), ("max", "dot", 1.2))
_GAP = 0.045


def latency(run: RunView) -> Chart:
    windows = run.phases.windows
    if not (phases := windows.phases):
        return Chart("latency", _TITLE, ["No call of a step is in the history."])
    unit, size = style.unit_for(float(np.nanmedian(windows.mean("p50_s", phases[0]))))
    data, axes, titles, shapes = [], dict[str, Json](), [], []
    ends = [windows.origin_s, windows.times_s[-1] + windows.width_s]
    events = [event for event in style.events(run) if ends[0] <= event["x0"] <= ends[1]]
    width = (1 + _GAP) / len(phases)
    for index, phase in enumerate(phases):
        suffix = str(index + 1) if index else ""
        typical = (median_rank(windows.mean(f"{name}_s", phase)) for name in ("p50", "p99"))
        series = (*typical, np.fmax.reduce(windows.longest_s(phase), axis=0))
        for (name, dash, weight), values_s in zip(_LINES, series, strict=True):
            line = {"color": style.PHASE_COLORS[phase], "dash": dash, "width": weight}
            data.append(
                {"type": "scatter", "name": name, "legendgroup": name, "showlegend": not index}
                | {"x": windows.times_s.round(4).tolist(), "y": numbers(values_s / size)}
                | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "line": line}
                | {"mode": "lines+markers", "marker": {"size": 2 if len(values_s) > 4 else 6}}
                | {"hovertemplate": f"%{{y:,}} {unit}"}
            )
        left = index * width
        domain = [left, min(1, left + width - _GAP)]
        shared = {"range": ends} | ({"matches": "x"} if index else {})
        axes[f"xaxis{suffix}"] = style.axis("seconds into the run", domain=domain, **shared)
        axes[f"yaxis{suffix}"] = style.axis(
            "" if index else unit, anchor=f"x{suffix}", rangemode="tozero"
        )
        corner = {"xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
        titles.append(style.label(f"<b>{phase}</b>", left, 1, **corner))
        shapes += [event | {"xref": f"x{suffix}"} for event in events]
    figure = style.figure(
        data,
        260,
        **axes,
        annotations=titles,
        shapes=shapes,
        showlegend=True,
        hovermode="x unified",
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        margin={"l": 56, "r": 8, "t": 30, "b": 44},
    )
    notes = [
        "From summaries of half a second: p50 and p99 are the median rank's, averaged over "
        f"{lasting(windows.width_s)}, and max is the longest call of any rank. A call that never "
        "ended is not counted."
    ]
    if shapes:
        notes.append("Uprights mark injected faults (dotted) and the failure (dashed).")
    return Chart("latency", _TITLE, notes, figure, timed=True)

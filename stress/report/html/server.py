"""What a real server's clients saw over time: latency, failed requests and /health."""

import numpy as np

from stress.analysis.wording import counted
from stress.kinds import Ending
from stress.report.html import style
from stress.report.html.style import Chart, Json, lasting, numbers
from stress.report.view.run import RunView
from stress.report.view.windows import Floats

_TITLE = "Latency and /health over time"
# Beyond this many requests, each point is the worst of a stretch of time.
_MAX_POINTS = 2000
_COLUMNS = ("role", "due_s", "ttft_s", "max_gap_s", "ending")
_LINES = (("ttft_s", "first token", "#3b78c9"), ("max_gap_s", "longest gap", "#2aa198"))
_BAD_ENDINGS = [str(one) for one in Ending if one.is_failure or one is Ending.HUNG]
_GREEN, _AMBER = "#2f8f4e", "#a86500"


def service_chart(run: RunView) -> Chart:
    table = run.folder.table("requests", _COLUMNS)
    role, due_s, _, _, ending = (table[name].to_numpy() for name in _COLUMNS)
    is_load = role != "calibration"
    if not is_load.any():
        return Chart("service", _TITLE, ["No request of the load is in the history."])
    data = []
    for column, name, color in _LINES:
        values_ms = 1000 * table[column].to_numpy().astype(float)
        times_s, worst_ms = _worst(due_s[is_load], values_ms[is_load])
        data.append(_points(name, color, times_s, numbers(worst_ms), "y", "%{y:,} ms"))
    for bad in _BAD_ENDINGS:
        times_s = due_s[is_load & (ending == bad)]
        if len(times_s):
            times_s = _worst(times_s, np.ones(len(times_s)))[0]
            row = ["requests"] * len(times_s)
            data.append(
                _points(bad, _AMBER if bad == "hung" else style.INK, times_s, row, "y2", bad)
            )
    data += _health(run, float(due_s[is_load].min()))
    figure = style.figure(
        data,
        380,
        xaxis=style.axis("seconds into the run; a request is drawn where it was sent", anchor="y2"),
        yaxis=style.axis("ms", type="log", domain=[0.26, 1], minorloglabels="complete"),
        yaxis2=style.axis(domain=[0, 0.2], type="category", range=[-0.7, 1.7]),
        shapes=style.events(run),
        showlegend=True,
        margin={"l": 72, "r": 16, "t": 30, "b": 48},
    )
    notes = [f"{counted(int(is_load.sum()), 'request')}, canaries included."]
    if is_load.sum() > _MAX_POINTS:
        notes.append(f"Each point is the worst of {lasting(np.ptp(due_s[is_load]) / _MAX_POINTS)}.")
    if figure["layout"]["shapes"]:
        notes.append("Uprights mark injected faults (dotted) and the failure (dashed).")
    return Chart("service", _TITLE, notes, figure)


def _health(run: RunView, from_s: float) -> list[Json]:
    table = run.folder.table("health", ["time_s", "status"])
    times_s, status = (table[name].to_numpy().astype(float) for name in ("time_s", "status"))
    kinds = (
        ("/health 200", _GREEN, status == 200),
        ("/health error", _AMBER, (status != 200) & ~np.isnan(status)),
        ("/health unanswered", style.MUTED, np.isnan(status)),
    )
    traces = []
    for name, color, chosen in kinds:
        if len(own_s := times_s[chosen & (times_s >= from_s)]):
            own_s = _worst(own_s, np.ones(len(own_s)))[0]
            trace = _points(name, color, own_s, ["/health"] * len(own_s), "y2", name)
            traces.append(trace | {"marker": {"color": color, "size": 7, "symbol": "square"}})
    return traces


def _worst(times_s: Floats, values: Floats) -> tuple[Floats, Floats]:
    known = ~np.isnan(values)
    times_s, values = times_s[known], values[known]
    if len(times_s) <= _MAX_POINTS:
        return times_s, values
    stretch = ((times_s - times_s.min()) / (np.ptp(times_s) or 1) * (_MAX_POINTS - 1)).astype(int)
    order = np.lexsort((-values, stretch))
    kept = order[np.unique(stretch[order], return_index=True)[1]]
    return times_s[kept], values[kept]


def _points(
    name: str, color: str, times_s: Floats, y: list[object] | list[str], axis: str, hover: str
) -> Json:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": times_s.round(3).tolist(),
        "y": y,
        "yaxis": axis,
        "marker": {"color": color, "size": 6, "symbol": "circle" if axis == "y" else "x"},
        "hovertemplate": f"{hover}<extra></extra>",
    }

"""Heat maps: rank by rank, and rank by time."""

import math
from typing import Any

import numpy as np

from stress.report.html import style
from stress.report.html.style import ROLE_COLORS, Chart, Json, largest, lasting, numbers
from stress.report.view.pairs import Pairs
from stress.report.view.run import RunView
from stress.report.view.waiting import Waiting
from stress.report.view.windows import WAITING, Floats, median_rank

MAX_CELLS = 128
_BLUES = ["#f3f7fc", "#9cc0e8", "#3b78c9", "#14315c"]
_VIOLETS = ["#f7f5fb", "#bdb2dd", "#6f5bb0", "#2b1b5e"]
_GREENS = ["#f2f8f6", "#9dd2c3", "#2a9181", "#0b4038"]
_HEIGHT_PX, _MAX_POINTERS = 360, 16


def traffic_map(run: RunView, pairs: Pairs) -> Chart:
    title = "Traffic, rank to rank"
    if not pairs.rows.any():
        return Chart("traffic", title, ["No checked row is in the history."])
    notes = ["Rows dispatched, in checked steps.", *_of_pairs(run, pairs)]
    figure = _rank_by_rank(run, pairs.rows, _BLUES, "rows", ("sender", "receiver"))
    return Chart("traffic", title, notes, figure)


def wait_maps(run: RunView, waiting: Waiting, pairs: Pairs) -> list[Chart]:
    title, axes = "Waits, rank to rank", ("rank waited for", "waiting rank")
    shares, charts = waiting.arrival_shares(), []
    if shares is None:
        charts.append(Chart("arrivals", title, ["No call of a step is kept singly."]))
    else:
        which = "last" if run.has_last_calls else "first"
        notes = [
            f"The share of a rank's time in its {which} calls that passed before the other rank "
            "had entered them. A late or absent rank is a dark column, whatever held it up.",
            *_grouping(run, "pairs"),
        ]
        figure = _rank_by_rank(run, 100 * shares, _VIOLETS, "%", axes, top=100)
        charts.append(Chart("arrivals", title, notes, figure, timed=True))
    if pairs.wait_cycles is not None:
        notes = ["GPU cycles spent waiting in dispatch and combine.", *_of_pairs(run, pairs)]
        figure = _rank_by_rank(run, pairs.wait_cycles, _VIOLETS, "cycles", axes)
        charts.append(Chart("cycles", "Waits, as DeepEP counts them", notes, figure, timed=True))
    return charts


def load_map(run: RunView) -> Chart:
    rows = run.phases.windows.mean("rows", "experts")
    if not np.isfinite(rows).any():
        return Chart("load", "Expert load", ["No checked step is in the history."])
    known = np.isfinite(rows)
    means = np.nansum(rows, axis=1) / np.maximum(1, known.sum(axis=1))
    usual = means[known.any(axis=1)].mean()
    notes = ["Rows that a rank's experts received in a batch; single experts are not recorded."]
    if usual:
        notes.append(f"Rank {means.argmax()} had most: {means.max() / usual:.2f} times the mean.")
    figure = _rank_by_time(run, rows, _GREENS, "rows", largest(rows))
    return Chart("load", "Expert load", [*notes, *_grouping(run, "ranks")], figure)


def lateness_map(run: RunView) -> Chart:
    windows, title = run.phases.windows, "Late arrivals"
    means = [windows.mean("duration_s", phase) for phase in WAITING if phase in windows.phases]
    waited_s = np.sum(means, axis=0)
    if not means or not np.isfinite(waited_s).any():
        return Chart("lateness", title, ["No whole round is in the history."])
    usual_s = median_rank(waited_s)
    late_s = (usual_s - waited_s).clip(min=0)
    # Against a whole round's wait, so that the noise of a healthy run stays pale.
    top_s = max(largest(late_s), float(np.nanmedian(usual_s)))
    unit, size = style.unit_for(top_s)
    notes = [
        "How much less than the median rank a rank waited in a round: the late rank waits least. "
        f"One that is as dark in the load map may only be busy."
        f" A column is {lasting(windows.width_s)}.",
        *_grouping(run, "ranks"),
    ]
    figure = _rank_by_time(run, late_s / size, _VIOLETS, unit, top_s / size)
    return Chart("lateness", title, notes, figure, timed=True)


def _group_size(run: RunView) -> int:
    """Ranks to a cell: whole nodes, or a whole part of one."""
    least = math.ceil(run.ranks / MAX_CELLS)
    per_node = run.ranks_per_node
    return next(n for n in range(least, run.ranks + 1) if not per_node % n or not n % per_node)


def _grouping(run: RunView, what: str) -> list[str]:
    size = _group_size(run)
    count = size**2 if what == "pairs" else size
    return [f"A cell shows the largest of {count} {what}."] if size > 1 else []


def _of_pairs(run: RunView, pairs: Pairs) -> list[str]:
    late = (
        f"The table is large, so only what was written from {pairs.since_s or 0:,.0f} s on is read."
    )
    return [*([late] if pairs.since_s is not None else []), *_grouping(run, "pairs")]


def _grouped(run: RunView, values: Floats, axis: int) -> Floats:
    """By the largest, since a mean would hide one rank among its neighbours."""
    return np.fmax.reduceat(values, np.arange(0, run.ranks, _group_size(run)), axis=axis)


def _rank_axis(run: RunView, title: str, **more: Any) -> Json:
    nodes_to_a_tick = math.ceil(run.nodes / 8)
    step = 1 if run.ranks <= 16 else run.ranks_per_node * nodes_to_a_tick
    step = step if run.nodes > 1 else math.ceil(run.ranks / 16)
    return style.axis(title, tick0=0, dtick=step, showgrid=False, **more)


def _heat(run: RunView, values: Floats, colors: list[str], unit: str, top: float) -> Json:
    size = _group_size(run)
    return {
        "type": "heatmap",
        "z": numbers(values),
        "y0": (size - 1) / 2,
        "dy": size,
        "zmin": 0,
        "zmax": top or 1,
        "colorscale": [[at / (len(colors) - 1), color] for at, color in enumerate(colors)],
        "colorbar": {"title": {"text": unit}, "thickness": 10, "outlinewidth": 0},
        "hoverongaps": False,
    }


def _rank_by_rank(
    run: RunView,
    values: Floats,
    colors: list[str],
    unit: str,
    titles: tuple[str, str],
    top: float | None = None,
) -> Json:
    cells = _grouped(run, _grouped(run, values, 0), 1)
    heat = _heat(run, cells, colors, unit, top or largest(values))
    near = "near " if heat["dy"] > 1 else ""
    said = f"{titles[0]}: {near}%{{x:.0f}}<br>{titles[1]}: {near}%{{y:.0f}}<br>%{{z:,}} {unit}"
    heat |= {"x0": heat["y0"], "dx": heat["dy"], "hovertemplate": f"{said}<extra></extra>"}
    borders = range(run.ranks_per_node, run.ranks, run.ranks_per_node) if run.nodes <= 16 else ()
    rule: Json = {"type": "line", "line": {"color": "white", "width": 2}}
    shapes = [style.box(at - 0.5, at - 0.5, 0, 1, "", yref="paper", **rule) for at in borders]
    shapes += [style.box(0, 1, at - 0.5, at - 0.5, "", xref="paper", **rule) for at in borders]
    return style.figure(
        [heat],
        _HEIGHT_PX,
        xaxis=_rank_axis(run, titles[0]),
        yaxis=_rank_axis(run, titles[1], autorange="reversed"),
        margin={"l": 56, "r": 8, "t": 20, "b": 44},
        shapes=shapes,
        annotations=[
            style.label("▼", rank, 1, color, yref="paper", yanchor="bottom")
            for rank, color in _pointers(run)
        ],
    )


def _rank_by_time(run: RunView, values: Floats, colors: list[str], unit: str, top: float) -> Json:
    windows = run.phases.windows
    heat = _heat(run, _grouped(run, values, 0), colors, unit, top)
    said = f"{'near ' if heat['dy'] > 1 else ''}rank %{{y:.0f}} at %{{x:.2f}} s<br>%{{z:,}} {unit}"
    heat |= {"x0": windows.times_s[0], "dx": windows.width_s}
    ends = [windows.origin_s, windows.times_s[-1] + windows.width_s / 2]
    return style.figure(
        [heat | {"hovertemplate": f"{said}<extra></extra>"}],
        _HEIGHT_PX - 60,
        xaxis=style.axis("seconds into the run", showgrid=False, range=ends),
        yaxis=_rank_axis(run, "rank", autorange="reversed"),
        margin={"l": 56, "r": 8, "t": 8, "b": 44},
        shapes=style.events(run),
        annotations=[
            style.label("◀", 1, rank, color, xref="paper", xanchor="left", xshift=-1)
            for rank, color in _pointers(run)
        ],
    )


def _pointers(run: RunView) -> list[tuple[int, str]]:
    named = [(rank, ROLE_COLORS[role][0]) for rank, role in run.roles.items()]
    return named if len(named) <= _MAX_POINTERS else []

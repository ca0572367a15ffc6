"""What the charts share. A figure is the plain data that plotly.js takes.

Red is kept for what the verdict blames, and amber for what it only suspects.
"""

import html
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stress.report.view.run import RankRole, RunView
from stress.report.view.windows import Floats
from stress.scenario.document import printable

Json = dict[str, Any]

INK, MUTED, RULE, RED = "#1c2430", "#5d6878", "#e3e7ed", "#d1242f"
FONT = "system-ui, -apple-system, 'Segoe UI', 'Liberation Sans', sans-serif"
PHASE_COLORS = {
    "dispatch": "#3b78c9",
    "experts": "#8f9cad",
    "combine": "#2aa198",
    "attention": "#c2a878",
    "sync": "#27406b",
    "side_traffic": "#8a63b8",
    "rebalance": "#d98c3f",
    "idle": "#eef1f4",
    "graph_replay": "#dfe4ea",
}
STAGE_COLOR = "#6b7280"
# The strong colour, and a tint of it.
ROLE_COLORS = {
    RankRole.CULPRIT: (RED, "#fde4e5"),
    RankRole.LINK_END: ("#74494d", "#fdeeee"),
    RankRole.SUSPECT: ("#a86500", "#fff2d1"),
    RankRole.STRAGGLER: ("#8241c4", "#f1e6fc"),
    RankRole.LOADED: ("#4d6b2f", "#ecf4e2"),
}
_UNITS = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))


@dataclass(frozen=True)
class Chart:
    """With no `figure`, the notes say why there is none."""

    id: str
    title: str
    notes: list[str] = field(default_factory=list)
    figure: Json | None = None
    # Its times are void on a shared GPU.
    timed: bool = False


def figure(data: list[Json], height: int, **layout: Any) -> Json:
    base = {
        "height": height,
        "margin": {"l": 64, "r": 16, "t": 12, "b": 48},
        "font": {"family": FONT, "size": 12, "color": INK},
        "hoverlabel": {"bgcolor": "white", "font": {"family": FONT, "color": INK}},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "showlegend": False,
    }
    return {"data": data, "layout": base | layout}


def axis(title: str = "", **more: Any) -> Json:
    label = {"text": title, "font": {"color": MUTED, "size": 12}, "standoff": 8}
    return {"title": label, "gridcolor": RULE, "zeroline": False, "automargin": True} | more


def label(text: str, x: float, y: float, color: str = INK, **more: Any) -> Json:
    """`text` is markup: pass what came from a run through `plain`."""
    return {"text": text, "x": x, "y": y, "showarrow": False, "font": {"color": color}} | more


def box(x0: float, x1: float, y0: float, y1: float, fill: str, **more: Any) -> Json:
    corners = {"x0": x0, "x1": x1, "y0": y0, "y1": y1}
    return {"type": "rect", **corners, "fillcolor": fill, "line": {"width": 0}} | more


def upright(x: float, color: str, dash: str, xref: str = "x") -> Json:
    line = {"color": color, "width": 1.5, "dash": dash}
    return box(x, x, 0, 1, color, type="line", line=line, xref=xref, yref="paper")


def events(run: RunView) -> list[Json]:
    """Lines for an axis of the whole run: dotted for a fault, dashed for the failure."""
    fired = [row["time_s"] for row in run.faults if row["event"] == "fired"]
    failed = [] if run.failed_s is None else [upright(run.failed_s, INK, "dash")]
    return [*(upright(time_s, INK, "dot") for time_s in fired[:50]), *failed]


def plain(text: object, limit: int = 80, wrap: int | None = None) -> str:
    """Plotly reads tags and links in any text."""
    shown = printable(str(text))
    shown = shown if len(shown) <= limit else f"{shown[: limit - 1]}…"
    lines = textwrap.wrap(shown, wrap) if wrap else [shown]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def unit_for(seconds: float) -> tuple[str, float]:
    return next((unit for unit in _UNITS if seconds >= unit[1]), _UNITS[-1])


def lasting(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:,.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
    name, size = unit_for(seconds)
    return f"{float(f'{seconds / size:.3g}'):g} {name}"


def numbers(values: Floats) -> list[Any]:
    """To three digits, which keeps the page small. NaN is a gap."""
    if values.ndim > 1:
        return [numbers(row) for row in values]
    return [float(f"{x:.3g}") if math.isfinite(x) else None for x in values.tolist()]


def largest(values: Floats) -> float:
    return float(np.max(values, initial=0.0, where=np.isfinite(values)))

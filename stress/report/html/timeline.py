"""Rank by time, around the failure. A long standstill is drawn on an axis of its own."""

import math
from collections import defaultdict

from stress.analysis.wording import counted
from stress.report.html import style
from stress.report.html.framing import TimeAxis, axes_for, ranks_to_show
from stress.report.html.style import INK, MUTED, ROLE_COLORS, Chart, Json, label, lasting, plain
from stress.report.view.run import RankRole, RunView
from stress.report.view.waiting import Waiting

# Shares of the width: the calls, the standstill, and then each rank's state in words.
_CALLS_END, _STILL_START, _STILL_END = 0.57, 0.58, 0.71
_ROLES_START = 0.8
_MAX_FAULTS = 50
_TOP_PX, _BOTTOM_PX = 46, 44


def timeline(run: RunView, waiting: Waiting) -> Chart:
    if not any(run.calls):
        return Chart("timeline", "Timeline", ["The history holds no call of any rank."])
    return _Timeline(run, waiting).chart()


class _Timeline:
    def __init__(self, run: RunView, waiting: Waiting) -> None:
        self._run, self._waiting = run, waiting
        self._rows = {rank: row for row, rank in enumerate(ranks_to_show(run, waiting))}
        self._failed_s = run.failed_s if run.has_last_calls else None
        self._axes = axes_for(run, self._rows, self._failed_s)
        has_states = waiting.applies or len(self._axes) > 1
        self._words_at = (
            _STILL_END if has_states else _ROLES_START if run.failure or run.roles else 1
        )
        self._shapes: list[Json] = []
        self._labels: list[Json] = []

    def chart(self) -> Chart:
        calls_axis = self._axes[0]
        self._draw_rows()
        data = [*self._bars(), *self._faults()]
        self._draw_failure()
        end = _CALLS_END if len(self._axes) > 1 else self._words_at
        axes = {
            "xaxis": calls_axis.layout(f"0 is {calls_axis.zero_s:,.3f} s into the run", [0, end])
        }
        for still in self._axes[1:]:
            domain = [_STILL_START, _STILL_END]
            axes["xaxis2"] = still.layout("standstill", domain) | {"nticks": 4, "fixedrange": True}
        rows = style.axis(
            tickvals=list(self._rows.values()),
            ticktext=[self._name(rank) for rank in self._rows],
            range=[len(self._rows) - 0.5, -0.5],
            showgrid=False,
            fixedrange=True,
        )
        height = len(self._rows) * (30 if len(self._rows) <= 8 else 21) + _TOP_PX + _BOTTOM_PX
        figure = style.figure(
            data,
            height,
            **axes,
            yaxis=rows,
            barmode="overlay",
            showlegend=True,
            legend={"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
            margin={"l": 64, "r": 8, "t": _TOP_PX, "b": _BOTTOM_PX},
            shapes=self._shapes,
            annotations=self._labels,
        )
        return Chart("timeline", self._title(), self._notes(), figure, timed=True)

    def _title(self) -> str:
        run = self._run
        if not run.has_last_calls:
            return "Timeline of the first calls"
        if run.failure is None:
            return "Timeline of the last calls"
        return f"Timeline around the failure{self._waiting.failed_round.replace(' of', ' in')}"

    def _name(self, rank: int) -> str:
        name, role = f"rank {rank}", self._run.roles.get(rank)
        if role:
            name = f'<b><span style="color:{ROLE_COLORS[role][0]}">{name}</span></b>'
        node = self._run.node_of(rank)
        is_first = rank == min(other for other in self._rows if self._run.node_of(other) == node)
        return (
            f'<span style="color:{MUTED}">node {node}</span>   {name} ' if is_first else f"{name} "
        )

    def _draw_rows(self) -> None:
        run, previous = self._run, None
        for rank, row in self._rows.items():
            role = run.roles.get(rank)
            across: Json = {"xref": "paper", "layer": "below"}
            if role:
                tint = ROLE_COLORS[role][1]
                self._shapes.append(style.box(0, 1, row - 0.5, row + 0.5, tint, **across))
            if previous not in (None, run.node_of(rank)):
                rule = across | {"type": "line", "line": {"color": "#c5ccd6", "width": 1}}
                self._shapes.append(style.box(0, 1, row - 0.5, row - 0.5, "", **rule))
            previous = run.node_of(rank)
            if self._run.failure or run.roles:
                text = plain(self._waiting.words(rank))
                text = ": ".join(filter(None, (role and f"<b>{role}</b>", text)))
                color = ROLE_COLORS[role][0] if role else MUTED
                place = {"xref": "paper", "xanchor": "left", "xshift": 8}
                self._labels += [label(text, self._words_at, row, color, **place)] * bool(text)

    def _bars(self) -> list[Json]:
        groups: dict[tuple[str, str], list[tuple[int, float, float, str]]] = defaultdict(list)
        for rank in self._rows:
            calls, went_on = self._run.calls[rank], self._waiting.went_on(rank)
            for call in calls:
                said = f"rank {rank}: {plain(call.place)}<br>"
                if call.exit_s is not None:
                    said += lasting(call.exit_s - call.enter_s)
                    said += "" if call.rows is None else f", {counted(round(call.rows), 'row')}"
                    groups[call.phase, ""].append((rank, call.enter_s, call.exit_s, said))
                elif not went_on:
                    end_s = max(call.enter_s, self._failed_s or self._axes[0].end_s)
                    groups[call.phase, "/"].append((rank, call.enter_s, end_s, f"{said}unfinished"))
            if went_on:
                start_s = max((call.latest_s for call in calls), default=self._axes[0].start_s)
                end_s = float(self._run.phases.windows.ended_s[rank])
                groups["only summarised", "."].append((rank, start_s, end_s, "only summarised"))
        bars = []
        # Those that hold other calls are drawn first, and so behind them.
        for phase, pattern in sorted(groups, key=lambda key: (key[0] != "graph_replay", key[1])):
            bars += [self._bar(phase, pattern, groups[phase, pattern], axis) for axis in self._axes]
        return bars

    def _bar(
        self, phase: str, pattern: str, spans: list[tuple[int, float, float, str]], axis: TimeAxis
    ) -> Json:
        color = style.PHASE_COLORS.get(phase, style.STAGE_COLOR)
        hatch = {"shape": pattern, "fgcolor": color, "bgcolor": "white", "size": 6, "solidity": 0.3}
        in_view = any(end_s > axis.start_s for _, _, end_s, _ in spans)
        name = plain(f"{phase}, unfinished" if pattern == "/" else phase)
        return {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "legendgroup": name,
            "showlegend": axis is self._axes[0] and in_view,
            "legendrank": [*style.PHASE_COLORS, phase].index(phase) + 10 * bool(pattern),
            "xaxis": axis.name,
            "y": [self._rows[rank] for rank, *_ in spans],
            "base": [axis.x(start_s) for _, start_s, _, _ in spans],
            "x": [round(axis.x(end_s) - axis.x(start_s), 6) for _, start_s, end_s, _ in spans],
            "width": 0.84 if phase == "graph_replay" else 0.64,
            "hovertext": [said for *_, said in spans],
            "hoverinfo": "text",
            "marker": {"color": color} | ({"pattern": hatch} if pattern else {}),
        }

    def _axis_of(self, time_s: float) -> TimeAxis:
        return self._axes[-1] if time_s > self._axes[0].end_s else self._axes[0]

    def _faults(self) -> list[Json]:
        marks, run, labelled_s = [], self._run, math.inf
        # From the latest, whose name matters most if two would overlap.
        for fault in [row for row in run.faults if row["event"] == "fired"][::-1][:_MAX_FAULTS]:
            axis, nodes = self._axis_of(fault["time_s"]), fault["nodes"] or []
            x, name = axis.x(fault["time_s"]), plain(f"injected {fault['kind']}")
            if fault["rank"] is None:
                rows = [row for rank, row in self._rows.items() if run.node_of(rank) in nodes]
            else:
                rows = [row for rank, row in self._rows.items() if rank == fault["rank"]]
            self._shapes.append(style.upright(x, INK, "dot", axis.name))
            room_s = (self._axes[0].end_s - self._axes[0].start_s) / 4
            if axis.start_s <= fault["time_s"] <= min(axis.end_s, labelled_s - room_s):
                labelled_s = fault["time_s"]
                above = {"xref": axis.name, "yref": "paper", "yanchor": "bottom"}
                self._labels.append(label(f"{name} ◆", x, 1, xanchor="right", xshift=7, **above))
            marker = {"symbol": "diamond", "size": 12, "color": INK}
            marks.append(
                {"type": "scatter", "mode": "markers", "x": [x] * len(rows), "y": rows}
                | {"xaxis": axis.name, "hovertext": name, "hoverinfo": "text", "showlegend": False}
                | {"marker": marker | {"line": {"color": "white", "width": 1.5}}}
            )
        return marks

    def _draw_failure(self) -> None:
        if self._failed_s is None or self._run.failure is None:
            return
        axis = self._axis_of(self._failed_s)
        x, text = axis.x(self._failed_s), f"<b>{plain(self._run.failure.kind)}</b> seen"
        self._shapes.append(style.upright(x, INK, "dash", axis.name))
        if axis.start_s <= self._failed_s:
            above = {"xref": axis.name, "yref": "paper", "yanchor": "bottom"}
            self._labels.append(label(text, x, 1, xanchor="left", xshift=8, **above))

    def _notes(self) -> list[str]:
        run, notes = self._run, []
        if len(self._rows) < run.ranks:
            named = "those that the verdict names, their neighbours and " if run.roles else ""
            notes.append(f"{len(self._rows)} of {run.ranks:,} ranks: {named}a sample.")
        if run.has_last_calls:
            notes.append("Only a rank's last calls are kept singly; earlier ones are summarised.")
        else:
            notes.append("Only the first calls were kept singly; later ones are summarised.")
        if any(row["rank"] is None for row in run.faults):
            notes.append("Ranks are held, outside any call, while a cluster fault is applied.")
        if RankRole.CULPRIT in run.roles.values() and run.blames_a_node:
            notes.append("The last calls of a node that stopped answering may be missing.")
        return notes

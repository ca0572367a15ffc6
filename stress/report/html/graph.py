"""Who waits for whom. A band is a node, and a column is a place in the program.

Nodes that are all alike share a band, so that 128 of them take no more room than four.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stress.analysis.wording import counted, numbered
from stress.report.html import style
from stress.report.html.style import INK, MUTED, RED, ROLE_COLORS, Chart, Json, label, plain
from stress.report.view.run import RankRole, RunView
from stress.report.view.waiting import Waiting

_TITLE = "Who waits for whom"
_OWN_BANDS, _SHARED_BANDS, _COLUMNS, _MAX_ARROWS = 6, 3, 4, 60
# x is in thousandths of the width, and y in pixels.
_NAMES_X, _PILL_X, _HEAD_Y, _PILL_Y, _GAP_Y = 250, 164, 44, 30, 10


@dataclass(frozen=True)
class _Pill:
    ranks: tuple[int, ...]
    role: RankRole | None
    x: float
    y: float


def graph(run: RunView, waiting: Waiting) -> Chart:
    if not waiting.applies:
        why = "The ranks' last calls are not in the history."
        if run.has_last_calls:
            why = "No rank was left waiting by this kind of failure."
        return Chart("waits", _TITLE, [why])
    return _Graph(run, waiting).chart()


class _Graph:
    def __init__(self, run: RunView, waiting: Waiting) -> None:
        self._run, self._waiting = run, waiting
        self._stands = sorted(set(waiting.stands))
        columns = {stand: min(at, _COLUMNS - 1) for at, stand in enumerate(self._stands)}
        self._awaited = {rank for wait in waiting.waits if wait.named for rank in wait.awaited}
        naming = {rank for wait in waiting.waits if wait.named for rank in wait.ranks}
        # Ranks that have the same key, in one band, are one pill.
        self._keys = [
            (columns[stand], run.roles.get(rank), rank in self._awaited, rank in naming)
            for rank, stand in enumerate(waiting.stands)
        ]
        self._pill_of: dict[int, _Pill] = {}
        self._shapes: list[Json] = []
        self._labels: list[Json] = []

    def chart(self) -> Chart:
        self._draw_heads()
        y = float(_HEAD_Y)
        for nodes in self._bands():
            y = self._draw_band(nodes, y) + _GAP_Y / 2
        heads = self._draw_arrows()
        self._draw_link()
        pills = list(dict.fromkeys(self._pill_of.values()))
        for pill in pills:
            self._draw_pill(pill)
        hover: Json = {"type": "scatter", "mode": "markers", "marker": {"opacity": 0, "size": 30}}
        hover |= {"x": [pill.x for pill in pills], "y": [pill.y for pill in pills]}
        said = [numbered("rank", pill.ranks) for pill in pills]
        hidden = {"visible": False, "fixedrange": True}
        figure = style.figure(
            [hover | {"hovertext": said, "hoverinfo": "text"}, heads],
            round(y),
            xaxis=hidden | {"range": [0, 1000]},
            yaxis=hidden | {"range": [y, 0]},
            margin=dict.fromkeys("lrtb", 0),
            shapes=self._shapes,
            annotations=self._labels,
        )
        return Chart("waits", _TITLE, self._notes(), figure)

    def _bands(self) -> list[list[int]]:
        run = self._run
        named = [*run.link, *map(run.node_of, [*run.roles, *sorted(self._awaited)])]
        own = list(dict.fromkeys(named))[:_OWN_BANDS]
        own = list(range(run.nodes)) if run.nodes <= _OWN_BANDS else own
        alike = defaultdict(list)
        for node in range(run.nodes):
            if node not in own:
                alike[frozenset(self._keys[rank] for rank in run.ranks_of(node))].append(node)
        shared = sorted(alike.values(), key=len)
        rest = sorted(node for nodes in shared[_SHARED_BANDS - 1 :] for node in nodes)
        bands = [*([node] for node in own), *shared[: _SHARED_BANDS - 1], rest]
        return sorted(filter(None, bands))

    def _x(self, column: int) -> float:
        columns = min(len(self._stands), _COLUMNS)
        return _NAMES_X + (column + 0.5) * (1000 - _NAMES_X) / max(2, columns)

    def _draw_heads(self) -> None:
        words = [stand.words for stand in self._stands]
        if len(words) > _COLUMNS:
            words[_COLUMNS - 1 :] = [f"{len(words) - _COLUMNS + 1} other places"]
        for column, text in enumerate(words):
            head = f"<b>{plain(text, wrap=26 if len(words) > 2 else 50)}</b>"
            self._labels.append(label(head, self._x(column), _HEAD_Y / 2))

    def _draw_band(self, nodes: Sequence[int], top: float) -> float:
        run = self._run
        cells = defaultdict(list)
        for rank in (rank for node in nodes for rank in run.ranks_of(node)):
            cells[self._keys[rank]].append(rank)
        stacked: dict[int, int] = defaultdict(int)
        for (column, role, *_), ranks in cells.items():
            y = top + _GAP_Y + _PILL_Y / 2 + stacked[column] * (_PILL_Y + _GAP_Y)
            self._pill_of |= dict.fromkeys(ranks, _Pill(tuple(ranks), role, self._x(column), y))
            stacked[column] += 1
        bottom = top + _GAP_Y + max(stacked.values()) * (_PILL_Y + _GAP_Y)
        self._shapes.append(style.box(0, 1000, top, bottom, "#f3f5f8", layer="below"))
        name = numbered("node", nodes)
        detail = counted(len(nodes), "node") if len(nodes) > 1 else run.host_of(nodes[0]) or ""
        text = f'<b>{plain(name, 28)}</b><br><span style="color:{MUTED}">{plain(detail, 28)}</span>'
        self._labels.append(label(text, 10, (top + bottom) / 2, xanchor="left", align="left"))
        return bottom

    def _draw_pill(self, pill: _Pill) -> None:
        strong, fill = ROLE_COLORS[pill.role] if pill.role else ("#9aa5b4", "white")
        ink = strong if pill.role else INK
        if pill.role is RankRole.CULPRIT:
            fill, ink = strong, "white"
        dash = "dash" if pill.role is RankRole.SUSPECT else "solid"
        x, y, line = pill.x, pill.y, {"color": strong, "width": 1.5, "dash": dash}
        corners = x - _PILL_X / 2, x + _PILL_X / 2, y - _PILL_Y / 2, y + _PILL_Y / 2
        self._shapes.append(style.box(*corners, fill, line=line))
        text = numbered("rank", pill.ranks)
        text = text if len(text) <= (16 if pill.role else 24) else counted(len(pill.ranks), "rank")
        text = f"<b>{text}</b>: {pill.role}" if pill.role else text
        self._labels.append(label(text, x, y, ink))

    def _draw_arrows(self) -> Json:
        arrows: dict[tuple[_Pill, _Pill], bool] = {}
        for wait in self._waiting.waits:
            sources, targets = (
                {id(self._pill_of[rank]): self._pill_of[rank] for rank in ranks}.values()
                for ranks in (wait.ranks, wait.awaited)
            )
            for ends in ((source, target) for source in sources for target in targets):
                arrows[ends] = arrows.get(ends, False) or wait.named
        tips = [
            self._draw_arrow(*ends, named) for ends, named in list(arrows.items())[:_MAX_ARROWS]
        ]
        marker = {"symbol": [tip[2] for tip in tips], "size": 13, "color": INK}
        heads = {"type": "scatter", "mode": "markers", "hoverinfo": "skip", "marker": marker}
        return heads | {"x": [tip[0] for tip in tips], "y": [tip[1] for tip in tips]}

    def _draw_arrow(self, source: _Pill, target: _Pill, named: bool) -> tuple[float, float, str]:
        """From side to side. Within a column, it goes out to the right and comes back."""
        way = 1 if source.x >= target.x else -1
        x1, y1 = target.x + way * _PILL_X / 2, target.y
        if source.x == target.x:
            x0, y0 = x1, source.y + 9
            bend = x1 + min(70, 30 + abs(y1 - y0) / 5)
        else:
            x0, y0 = source.x - way * _PILL_X / 2, source.y
            bend = (x0 + x1) / 2
        path = f"M {x0},{y0} C {bend},{y0} {bend},{y1} {x1 + way * 7},{y1}"
        line = {"color": INK, "width": 1.5, "dash": "dot" if named else "solid"}
        self._shapes.append({"type": "path", "path": path, "line": line})
        return x1, y1, "arrow-left" if way > 0 else "arrow-right"

    def _draw_link(self) -> None:
        run = self._run
        ends = {run.node_of(rank): self._pill_of[rank] for rank in run.roles if run.link}
        if len(ends) != 2:
            return
        (a, b), x = ends.values(), _NAMES_X + 10
        path = f"M {a.x},{a.y} L {x},{a.y} L {x},{b.y} L {b.x},{b.y}"
        self._shapes.append({"type": "path", "path": path, "line": {"color": RED, "width": 4}})
        badge = {"bgcolor": RED, "borderpad": 5}
        self._labels.append(
            label("<b>✕ culprit: this link</b>", x, (a.y + b.y) / 2, "white", **badge)
        )

    def _notes(self) -> list[str]:
        kinds, notes = {wait.named for wait in self._waiting.waits}, []
        if False in kinds:
            notes.append(
                "An arrow leads from ranks in a call to ranks that were not seen to enter it."
            )
        if True in kinds:
            notes.append("A dotted arrow is a peer that the library's own timeout named.")
        # A stage before the steps is many calls, which the history does not tell apart.
        in_steps = [call for call in self._waiting.inside.values() if call.step is not None]
        if not kinds and len(in_steps) == self._run.ranks and len(self._stands) == 1:
            notes.append("Every rank had entered the same call, so none was absent.")
        elif not kinds:
            notes.append("The history shows no rank waiting for a particular other.")
        return [*notes, "To be waited for is not to be at fault."] if kinds else notes

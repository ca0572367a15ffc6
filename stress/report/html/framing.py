"""Which ranks, and which stretch of time, a timeline shows."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from stress.report.html import style
from stress.report.html.style import Json
from stress.report.view.run import RunView
from stress.report.view.waiting import Waiting

MAX_ROWS = 16
_CALLS_IN_VIEW = 19


@dataclass(frozen=True)
class TimeAxis:
    name: str
    start_s: float
    end_s: float
    zero_s: float

    @property
    def unit(self) -> tuple[str, float]:
        return style.unit_for(self.end_s - self.start_s)

    def x(self, time_s: float) -> float:
        return round((time_s - self.zero_s) / self.unit[1], 6)

    def layout(self, title: str, domain: list[float]) -> Json:
        ends = [self.x(self.start_s), self.x(self.end_s)]
        return style.axis(title, range=ends, domain=domain, ticksuffix=f" {self.unit[0]}")


def ranks_to_show(run: RunView, waiting: Waiting) -> list[int]:
    """Those that the verdict names, their neighbours, one of every state, and an even spread."""
    by_node = sorted(run.roles, key=lambda rank: rank % run.ranks_per_node)
    observer = -1 if run.observer is None else run.observer
    wanted = [*by_node[: MAX_ROWS // 2], *([observer] if observer in range(run.ranks) else [])]
    states = {stand: rank for rank, stand in reversed(list(enumerate(waiting.stands)))}
    neighbours = [rank for first in wanted[:1] for rank in run.ranks_of(run.node_of(first))[:8]]
    neighbours = [rank for rank in neighbours if rank not in run.roles]
    wanted += [*(states[stand] for stand in sorted(states)[:4]), *neighbours]
    for count in (max(1, MAX_ROWS - len(set(wanted))), MAX_ROWS):
        wanted += np.linspace(0, run.ranks - 1, count).round().astype(int).tolist()
    wanted.append(next(rank for rank, calls in enumerate(run.calls) if calls))
    shown = list(dict.fromkeys(wanted))[:MAX_ROWS]
    return sorted(shown if any(run.calls[rank] for rank in shown) else [*shown[:-1], wanted[-1]])


def axes_for(run: RunView, ranks: Collection[int], failed_s: float | None) -> list[TimeAxis]:
    """That of the calls, and one more for a standstill that would squeeze them."""
    fired_s = [row["time_s"] for row in run.faults if row["event"] == "fired"]
    zero_s = max(call.latest_s for rank in ranks for call in run.calls[rank])
    start_s = _start_s(run, ranks)
    if not any(call.step is not None for rank in ranks for call in run.calls[rank]):
        # Before the steps a rank may have a single marker, which gives no scale.
        start_s = min([start_s, *fired_s, 2 * zero_s - (failed_s or zero_s)]) - 1e-3
    span_s = max(zero_s - max(0.0, start_s), 1e-5)
    end_s = max([zero_s, *(t for t in fired_s if t < zero_s + span_s)]) + 0.06 * span_s
    if failed_s is not None and failed_s - end_s > span_s:
        still = TimeAxis("x2", end_s, failed_s + 0.01 * (failed_s - end_s), zero_s)
        return [TimeAxis("x", zero_s - span_s, end_s, zero_s), still]
    return [TimeAxis("x", zero_s - span_s, max(end_s, (failed_s or 0.0) + 0.03 * span_s), zero_s)]


def _start_s(run: RunView, ranks: Collection[int]) -> float:
    shown = [run.calls[rank] for rank in ranks if run.calls[rank]]
    shown = [[call for call in calls if call.step is not None] or calls for calls in shown]
    if run.failure is None:
        return min(calls[0].enter_s for calls in shown)
    starts_s = [statistics.median_low(calls[-_CALLS_IN_VIEW:][0].enter_s for calls in shown)]
    failed_round = (run.failure.step, -1 if run.failure.layer is None else run.failure.layer)
    for calls in (run.calls[rank] for rank in ranks if rank in run.roles):
        at_fault = [call for call in calls if (call.step, call.layer) == failed_round]
        starts_s += [call.enter_s for call in (*at_fault, *calls[-1:])]
    return min(starts_s)

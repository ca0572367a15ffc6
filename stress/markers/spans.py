"""Pairs one rank's markers into spans, and notices the markers that it left out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stress.fields.steps import NEIGHBOUR_PHASES, STEP_PHASES
from stress.kinds import Phase
from stress.markers import position as at
from stress.markers.position import Point, Schedule, Stage
from stress.markers.ring import POSITION, TIME, VALUE

# A span is four words: the position of its enter marker, both times, and the exit's value.
ENTER_NS, EXIT_NS, ROWS = 1, 2, 3
OPEN = -1
NO_SPANS = np.empty((0, 4), np.int64)
_MAX_OPEN = 8

_EXIT_POINT = np.full(len(Point), -1, np.int64)
_EXIT_POINT[list(at.EXITS)] = list(at.EXITS.values())
_PHASE_POINTS = {
    phase: [point for point in at.EXITS if point and point.phase is phase]
    for phase in (*STEP_PHASES, *NEIGHBOUR_PHASES, Phase.IDLE, Phase.GRAPH_REPLAY)
}


@dataclass(frozen=True)
class Summary:
    """All the spans of one phase that ended on one rank within a short window."""

    phase: Phase
    first_step: int
    last_step: int
    enter_ns: int
    exit_ns: int
    count: int
    total_ns: int
    p50_ns: int
    p99_ns: int
    max_ns: int
    # Rows per batch. Only `experts` spans of checked steps know them.
    mean_rows: float | None
    # The longest span, as [1, 4].
    slowest: NDArray[np.int64]


class SpanBuilder:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._open = np.empty((0, 3), np.int64)
        self._next_ordinal: int | None = 0
        self._ordinal_in_round = np.full(len(Point), -1, np.int64)
        first_round = (*schedule.step_points, *schedule.round_points)
        self._ordinal_in_round[list(first_round)] = range(len(first_round))
        self.last_position = at.NOWHERE
        # The first marker that the rank left out although it wrote a later one.
        self.gap: int | None = None

    def add(self, markers: NDArray[np.int64], after_overrun: bool = False) -> NDArray[np.int64]:
        """The spans that these [n, 3] markers, sorted by position, close."""
        if after_overrun:
            self._next_ordinal = None
            self._open = self._open[self._open[:, POSITION] & at.POINT_MASK == Point.STAGE_ENTER]
        if not len(markers):
            return NO_SPANS
        self.last_position = max(self.last_position, int(markers[-1, POSITION]))
        self._look_for_gap(markers)
        is_enter = _EXIT_POINT[markers[:, POSITION] & at.POINT_MASK] >= 0
        enters = np.concatenate([self._open, markers[is_enter]])
        wanted = self._exit_positions(enters[:, POSITION])
        index = np.searchsorted(markers[:, POSITION], wanted).clip(max=len(markers) - 1)
        closed = markers[index, POSITION] == wanted
        self._open = enters[~closed & (wanted > self.last_position)][-_MAX_OPEN:]
        exits = markers[index[closed]]
        spans = np.column_stack([enters[closed, :VALUE], exits[:, TIME], exits[:, VALUE]])
        return np.compress(spans[:, POSITION] != at.pack(Stage.STEPS), spans, axis=0)

    def open_spans(self) -> NDArray[np.int64]:
        enters = self._open[self._open[:, POSITION] != at.pack(Stage.STEPS)]
        return np.column_stack([enters[:, :VALUE], np.full((len(enters), 2), OPEN)])

    def _exit_positions(self, enters: NDArray[np.int64]) -> NDArray[np.int64]:
        points = enters & at.POINT_MASK
        exits: NDArray[np.int64] = enters - points + _EXIT_POINT[points]
        exits[points == Point.REPLAY_ENTER] += (self._schedule.layers - 1) << at.LAYER_SHIFT
        exits[points == Point.STAGE_ENTER] |= at.stage_exit(0)
        return exits

    def _look_for_gap(self, markers: NDArray[np.int64]) -> None:
        if self.gap is not None:
            return
        layers, points = self._schedule.layers, self._schedule.round_points
        positions = markers[markers[:, POSITION] >= at.pack(Stage.STEPS), POSITION]
        within = self._ordinal_in_round[positions & at.POINT_MASK]
        steps = positions >> at.STEP_SHIFT & at.STEP_MASK
        head = self._schedule.step_points
        per_step = len(head) + layers * len(points)
        within_step = (positions >> at.LAYER_SHIFT & at.LAYER_MASK) * len(points) + within
        ordinals = (steps * per_step + within_step)[within >= 0]
        if markers[-1, POSITION] == at.stage_exit(Stage.STEPS):
            # The last marker holds the number of steps, and stands for the start of one more.
            ordinals = np.append(ordinals, markers[-1, VALUE] * per_step)
        is_between_steps = len(positions) and positions[-1] & at.POINT_MASK < Point.SYNC_ENTER
        if is_between_steps:
            # A rank that has left something out may wait here for ever, so this cannot wait.
            ordinals = np.append(ordinals, steps[-1] * per_step)
        if not len(ordinals):
            return
        first = int(ordinals[0]) if self._next_ordinal is None else self._next_ordinal
        missed = np.flatnonzero(ordinals != first + np.arange(len(ordinals)))
        self._next_ordinal = int(ordinals[-1]) + (not is_between_steps)
        if len(missed):
            step, index = divmod(first + int(missed[0]), per_step)
            layer = max(0, index - len(head)) // len(points)
            point = (*head, *points)[index - layer * len(points)]
            self.gap = at.pack(Stage.STEPS, step, layer, point)


def summarise(spans: NDArray[np.int64]) -> list[Summary]:
    """One summary for each phase of the steps."""
    spans = spans[spans[:, POSITION] >= at.pack(Stage.STEPS)]
    points = spans[:, POSITION] & at.POINT_MASK
    groups = {
        phase: spans[(points == enters[0]) | (points == enters[-1])]
        for phase, enters in _PHASE_POINTS.items()
    }
    return [_summary(phase, group) for phase, group in groups.items() if len(group)]


def _summary(phase: Phase, spans: NDArray[np.int64]) -> Summary:
    lengths = spans[:, EXIT_NS] - spans[:, ENTER_NS]
    durations = np.sort(lengths)
    steps = spans[:, POSITION] >> at.STEP_SHIFT & at.STEP_MASK
    rows = spans[spans[:, ROWS] >= 0, ROWS]
    return Summary(
        phase=phase,
        first_step=int(steps.min()),
        last_step=int(steps.max()),
        enter_ns=int(spans[:, ENTER_NS].min()),
        exit_ns=int(spans[:, EXIT_NS].max()),
        count=len(spans),
        total_ns=int(durations.sum()),
        p50_ns=int(durations[len(durations) // 2]),
        p99_ns=int(durations[len(durations) * 99 // 100]),
        max_ns=int(durations[-1]),
        mean_rows=float(rows.mean()) if phase is Phase.EXPERTS and len(rows) else None,
        slowest=spans[lengths.argmax(), None],
    )

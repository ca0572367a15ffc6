"""A marker's place in a run, packed so that later places are larger integers.

From the top: stage (3 bits), step (36), layer (12), point (12).
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from stress.kinds import Phase

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

STAGE_SHIFT, STEP_SHIFT, LAYER_SHIFT = 60, 24, 12
STEP_MASK, LAYER_MASK, POINT_MASK = 2**36 - 1, 2**12 - 1, 2**12 - 1
NOWHERE = -1
WARMUP_STEPS = 2


class Stage(IntEnum):
    INIT = 0
    WARMUP = 1
    GRAPH_CAPTURE = 2
    STEPS = 3


class Point(IntEnum):
    """In the order in which they are passed. `_B` is the second batch of `two_batch`.

    `IDLE` and `REBALANCE` come before some steps. From `SYNC` to `_TP` they exist only with
    requests: `SYNC` is passed once in a step, and `_TP` is the all-reduce of an attention group.
    `SIDE` is the wait for a round's side traffic to end.
    """

    STAGE_ENTER = 0
    IDLE_ENTER = 1
    IDLE_EXIT = 2
    REBALANCE_ENTER = 3
    REBALANCE_EXIT = 4
    SYNC_ENTER = 5
    SYNC_EXIT = 6
    ATTENTION_ENTER = 7
    ATTENTION_EXIT = 8
    SYNC_ENTER_TP = 9
    SYNC_EXIT_TP = 10
    REPLAY_ENTER = 11
    DISPATCH_ENTER = 12
    DISPATCH_EXIT = 13
    DISPATCH_ENTER_B = 14
    DISPATCH_LAUNCHED_B = 15
    EXPERTS_ENTER = 16
    EXPERTS_EXIT = 17
    DISPATCH_AWAIT_B = 18
    DISPATCH_EXIT_B = 19
    SIDE_ENTER = 20
    SIDE_EXIT = 21
    COMBINE_ENTER = 22
    COMBINE_LAUNCHED = 23
    EXPERTS_ENTER_B = 24
    EXPERTS_EXIT_B = 25
    COMBINE_AWAIT = 26
    COMBINE_EXIT = 27
    COMBINE_ENTER_B = 28
    COMBINE_EXIT_B = 29
    REPLAY_EXIT = 30
    STAGE_EXIT = 31

    @property
    def phase(self) -> Phase:
        word = self.name.partition("_")[0].lower()
        return Phase({"replay": "graph_replay", "side": "side_traffic"}.get(word, word))

    @property
    def microbatch(self) -> int:
        return int(self.name.endswith("_B"))


SYNC_POINTS = (Point.SYNC_ENTER, Point.SYNC_EXIT)
_ATTENTION = (Point.ATTENTION_ENTER, Point.ATTENTION_EXIT)
_ALL_REDUCE = (Point.SYNC_ENTER_TP, Point.SYNC_EXIT_TP)
_SIDE = (Point.SIDE_ENTER, Point.SIDE_EXIT)
_TWO_BATCHES = tuple(
    Point(n) for n in range(Point.DISPATCH_ENTER, Point.REPLAY_EXIT) if n not in _SIDE
)
_ONE_BATCH = tuple(
    Point[f"{phase}_{edge}"]
    for phase in ("DISPATCH", "EXPERTS", "COMBINE")
    for edge in ("ENTER", "EXIT")
)
EXITS = {
    point: Point[point.name.replace("ENTER", "EXIT")] for point in Point if "ENTER" in point.name
}
# After these, a rank is blocked until its peers have done their part.
_WAITS = {
    point
    for point in _TWO_BATCHES
    if point.phase is not Phase.EXPERTS and ("ENTER" in point.name or "AWAIT" in point.name)
} | {Point.SYNC_ENTER, Point.SYNC_ENTER_TP, Point.REBALANCE_ENTER, Point.SIDE_ENTER}
# After these, a rank has an exchange in flight but is not waiting for it.
_OVERLAPS = {
    *range(Point.DISPATCH_LAUNCHED_B, Point.DISPATCH_AWAIT_B),
    *range(Point.COMBINE_LAUNCHED, Point.COMBINE_AWAIT),
}


def pack(stage: int, step: int = 0, layer: int = 0, point: int = 0) -> int:
    return stage << STAGE_SHIFT | step << STEP_SHIFT | layer << LAYER_SHIFT | point


def stage_exit(stage: int) -> int:
    return pack(stage, STEP_MASK, LAYER_MASK, Point.STAGE_EXIT)


def stage_of(position: int) -> Stage:
    """The stage that a rank whose last marker is this one is in, or has just left."""
    return Stage(max(0, position) >> STAGE_SHIFT)


def unpack(position: int) -> tuple[Stage, int, int, Point]:
    return (
        Stage(position >> STAGE_SHIFT),
        position >> STEP_SHIFT & STEP_MASK,
        position >> LAYER_SHIFT & LAYER_MASK,
        Point(position & POINT_MASK),
    )


@dataclass(frozen=True)
class Place:
    """A position in a user's words. Before the first step there is no step and no layer."""

    phase: Phase
    step: int | None = None
    layer: int | None = None

    def __str__(self) -> str:
        if self.step is None:
            return str(self.phase)
        return f"{self.phase} of step {self.step}, layer {self.layer}"


def place_of(position: int) -> Place:
    stage, step, layer, point = unpack(position)
    if stage is not Stage.STEPS:
        return Place(Phase[stage.name])
    return Place(point.phase, step, layer)


@dataclass(frozen=True)
class Schedule:
    """The markers that every rank of a run writes, which are the same for all."""

    layers: int
    microbatches: int = 1
    captures: bool = False
    # The ranks of an attention group. 0 in a run with no requests.
    attention_tp: int = 0
    side_traffic: bool = False
    # How long a rank rests after an `IDLE_ENTER`.
    quiet_s: float = 0.0
    # The first step before which the experts are rebalanced, and the steps from one to the next.
    rebalances: tuple[int, int] | None = None

    @classmethod
    def of(cls, scenario: "Scenario") -> "Schedule":
        workload = scenario.workload
        attention_tp = 0 if workload.requests is None else scenario.scheduler.attention_tp
        rebalance = workload.rebalance
        return cls(
            scenario.model.layers,
            workload.microbatches,
            workload.cuda_graph,
            attention_tp,
            side_traffic=workload.side_traffic is not None,
            quiet_s=0.0 if workload.idle is None else workload.idle.duration,
            rebalances=None if rebalance is None else (rebalance.starts[0], rebalance.every),
        )

    @property
    def step_points(self) -> tuple[Point, ...]:
        """Those that come before a step's first round."""
        return SYNC_POINTS if self.attention_tp else ()

    @property
    def round_points(self) -> tuple[Point, ...]:
        attention = _ATTENTION * (self.attention_tp > 0) + _ALL_REDUCE * (self.attention_tp > 1)
        exchange = _TWO_BATCHES if self.microbatches == 2 else _ONE_BATCH
        return tuple(sorted(attention + exchange + _SIDE * self.side_traffic))

    @property
    def _first_phase(self) -> Phase:
        return Phase.SYNC if self.attention_tp else Phase.DISPATCH

    def waits(self, position: int) -> bool:
        """Whether a rank whose last marker is this one is inside a call that needs its peers."""
        return position == pack(Stage.INIT) or (
            position != NOWHERE and position & POINT_MASK in _WAITS
        )

    def overlaps(self, position: int) -> bool:
        return self.microbatches == 2 and position != NOWHERE and position & POINT_MASK in _OVERLAPS

    def place(self, position: int) -> Place:
        """The call that a rank whose last marker is this one is in, or comes to next."""
        if position == NOWHERE:
            return Place(Phase.INIT)
        stage, step, layer, point = unpack(position)
        if stage is not Stage.STEPS:
            return self._place_before_steps(stage, point)
        if point is Point.STAGE_EXIT:
            return Place(Phase.UNKNOWN)
        if point in _WAITS or point is Point.IDLE_ENTER:
            return Place(point.phase, step, layer)
        if point is Point.REBALANCE_EXIT:
            return Place(self._first_phase, step, layer)
        if point < Point.REBALANCE_ENTER:
            return self._start_of(step)
        later = [other for other in self.round_points if other > point]
        if later:
            return Place(later[0].phase, step, layer)
        step, layer = divmod(step * self.layers + layer + 1, self.layers)
        return Place(self.round_points[0].phase, step, layer) if layer else self._start_of(step)

    def _start_of(self, step: int) -> Place:
        first, every = self.rebalances or (step + 1, 1)
        rebalances = step >= first and (step - first) % every == 0
        return Place(Phase.REBALANCE if rebalances else self._first_phase, step, 0)

    def _place_before_steps(self, stage: Stage, point: Point) -> Place:
        if point is not Point.STAGE_EXIT:
            return Place(Phase[stage.name])
        if stage is Stage.INIT:
            return Place(Phase.WARMUP)
        if stage is Stage.WARMUP and self.captures:
            return Place(Phase.GRAPH_CAPTURE)
        return Place(self._first_phase, 0, 0)

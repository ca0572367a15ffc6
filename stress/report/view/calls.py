"""The calls that the history keeps singly, and their order in the program."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from stress.markers.position import Place
from stress.report.view.windows import WAITING

STAGES = ("init", "warmup", "graph_capture")
# The all-reduce of an attention group is a `sync` too, but it comes after attention.
_GROUP_SYNC = ("group_sync", 0)
_ROUND = [
    *(("idle", 0), ("rebalance", 0)),
    *(("sync", 0), ("attention", 0), _GROUP_SYNC, ("graph_replay", 0)),
    *(("dispatch", 0), ("dispatch", 1), ("experts", 0), ("side_traffic", 0), ("combine", 0)),
    *(("experts", 1), ("combine", 1)),
]
_TURNS = {call: turn for turn, call in enumerate(_ROUND)}
Order = tuple[int, int, int, int]


class Call(NamedTuple):
    rank: int
    phase: str
    step: int | None
    layer: int | None
    microbatch: int | None
    enter_s: float
    exit_s: float | None
    rows: float | None
    # The same for every rank's part in this call, and larger for later calls.
    order: Order

    @property
    def place(self) -> str:
        place = str(Place(self.phase, self.step, self.layer))  # type: ignore[arg-type]
        return f"{place}, second batch" if self.microbatch else place

    @property
    def needs_every_rank(self) -> bool:
        if self.step is None:
            return True
        return self.phase in WAITING and self.order[3] != _TURNS[_GROUP_SYNC]

    @property
    def latest_s(self) -> float:
        return self.enter_s if self.exit_s is None else self.exit_s


def calls_by_rank(table: pa.Table, ranks: int) -> list[list[Call]]:
    """Each rank's calls in order. If a call is stored twice, the copy that ended is kept."""
    found: list[dict[tuple[str, float], Call]] = [{} for _ in range(ranks)]
    for call in _calls(table.sort_by([("rank", "ascending"), ("enter_s", "ascending")])):
        if call.exit_s is not None or (call.phase, call.enter_s) not in found[call.rank]:
            found[call.rank][call.phase, call.enter_s] = call
    return [list(calls.values()) for calls in found]


def _calls(table: pa.Table) -> Iterator[Call]:
    attended = None
    for row in zip(*(table[name].to_pylist() for name in Call._fields[:-1]), strict=True):
        rank, phase, step, layer, microbatch, enter_s = row[:6]
        if enter_s is None or phase is None:
            continue
        attended = (rank, step, layer) if phase == "attention" else attended
        is_group = phase == "sync" and (layer or attended == (rank, step, layer))
        turn = _TURNS.get(_GROUP_SYNC if is_group else (phase, microbatch or 0), len(_ROUND))
        if step is None:
            order = (STAGES.index(phase) if phase in STAGES else 0, 0, 0, 0)
        else:
            order = (len(STAGES), step, layer or 0, turn)
        yield Call._make((*row, order))

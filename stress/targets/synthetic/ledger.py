"""Turns the counters and fault flags on a rank's board into arrivals and rows of `faults`."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from stress.faults.base import Fault
from stress.fields.steps import NEIGHBOUR_PHASES, STEP_PHASES
from stress.history.records import FaultRow
from stress.markers.board import Board, FaultEvent
from stress.scenario.schema import Scenario
from stress.targets.reports import Arrivals

_RECORDED = (FaultEvent.ARMED, FaultEvent.FIRED, FaultEvent.UNDONE)
_COUNTERS = ("rows", "dispatch_wait_cycles", "combine_wait_cycles")
# The table grows with the square of the ranks, so larger runs get longer windows.
_PEERS_PER_SECOND = 64


class TrafficLedger:
    def __init__(self, counters: Mapping[str, NDArray[np.int64]]) -> None:
        """Each of the `counters` is a live total for every peer."""
        self._counters = [counters[name] for name in _COUNTERS]
        self._taken = np.zeros_like(self._counters)
        self._window_s = max(1.0, self._taken.shape[1] / _PEERS_PER_SECOND) - 0.2
        self._taken_s = 0.0

    def take(self, now_s: float, final: bool) -> Arrivals | None:
        if now_s - self._taken_s < self._window_s and not final:
            return None
        totals = np.stack(self._counters)
        growth, self._taken, self._taken_s = totals - self._taken, totals, now_s
        peers = np.flatnonzero(growth.any(axis=0))
        if not len(peers):
            return None
        waits = growth[1:].take(peers, axis=1) if totals[1:].any() else None
        return Arrivals(time_s=now_s, peers=peers, rows=growth[0, peers], waits=waits)


class FaultLedger:
    def __init__(self, scenario: Scenario, rank: int, board: Board, origin_ns: int) -> None:
        self._board = board
        self._origin_ns = origin_ns
        self._rank = rank
        self._node = scenario.topology.node_of(rank)
        self._faults = {
            index: fault for index, fault in enumerate(scenario.faults) if fault.firing_rank == rank
        }
        self._told: set[tuple[int, FaultEvent]] = set()
        self.may_thaw = any(fault.thaw_after_s for fault in self._faults.values())

    def thaw_is_due(self, now_ns: int) -> bool:
        """Stays true until the rank has woken, so a SIGCONT that came too early is repeated."""
        for index, fault in self._faults.items():
            if after_s := fault.thaw_after_s:
                fired, undone = self._board.faults[index, [FaultEvent.FIRED, FaultEvent.UNDONE]]
                if fired and not undone and now_ns + self._origin_ns >= fired + after_s * 1e9:
                    return True
        return False

    def take(self, now_s: float, process_ended: bool) -> list[FaultRow]:
        """Whatever a fault did ends with its rank's process."""
        rows = []
        for index, fault in self._faults.items():
            stamps = self._board.faults[index].tolist()
            if process_ended and stamps[FaultEvent.FIRED] and not stamps[FaultEvent.UNDONE]:
                stamps[FaultEvent.UNDONE] = 1
            for event in _RECORDED:
                if stamps[event] and (index, event) not in self._told:
                    self._told.add((index, event))
                    # A GPU writes 1, having no access to this clock.
                    time_s = (
                        now_s if stamps[event] == 1 else (stamps[event] - self._origin_ns) / 1e9
                    )
                    rows.append(fault_row(index, fault, event, time_s, [self._node], self._rank))
        return rows


def fault_row(
    index: int,
    fault: Fault,
    event: FaultEvent,
    time_s: float,
    nodes: list[int],
    rank: int | None = None,
) -> FaultRow:
    in_a_step = fault.phase in (*STEP_PHASES, *NEIGHBOUR_PHASES)
    return FaultRow(
        fault=index,
        kind=fault.kind,
        event=event.name.lower(),
        time_s=time_s,
        rank=rank,
        nodes=nodes,
        step=fault.step if in_a_step else None,
        layer=fault.layer if in_a_step else None,
        phase=fault.phase,
    )

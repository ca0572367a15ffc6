"""Turns the counters and fault flags on a rank's board into rows of `traffic` and `faults`."""

import numpy as np

from stress.history.records import FaultRow, TrafficRow
from stress.kinds import Phase
from stress.markers.board import Board, FaultEvent
from stress.scenario.cluster_faults import ClusterFault
from stress.scenario.rank_faults import STEP_PHASES, Freeze, RankFault
from stress.scenario.route_faults import Drop
from stress.scenario.schema import Scenario

_RECORDED = (FaultEvent.ARMED, FaultEvent.FIRED, FaultEvent.UNDONE)
_COUNTERS = ("rows", "dispatch_wait_cycles", "combine_wait_cycles")
# The table grows with the square of the ranks, so larger runs get longer windows.
_PEERS_PER_SECOND = 64


class TrafficLedger:
    def __init__(self, scenario: Scenario, rank: int, board: Board) -> None:
        self._rank = rank
        self._board = board
        self._row_bytes = scenario.row_bytes
        self._window_s = max(1.0, scenario.topology.ranks / _PEERS_PER_SECOND) - 0.2
        self._taken = np.zeros((len(_COUNTERS), scenario.topology.ranks), np.int64)
        self._taken_s = 0.0

    def take(self, now_s: float, final: bool) -> list[TrafficRow]:
        if now_s - self._taken_s < self._window_s and not final:
            return []
        totals = np.stack([self._board.peers[name] for name in _COUNTERS])
        growth, self._taken, self._taken_s = totals - self._taken, totals, now_s
        waits_known = bool(totals[1:].any())
        return [
            TrafficRow(
                time_s=now_s,
                src_rank=peer,
                dst_rank=self._rank,
                rows=rows,
                dispatch_bytes=rows * self._row_bytes[0],
                combine_bytes=rows * self._row_bytes[1],
                dispatch_wait_cycles=dispatch_wait if waits_known else None,
                combine_wait_cycles=combine_wait if waits_known else None,
            )
            for peer, (rows, dispatch_wait, combine_wait) in enumerate(growth.T.tolist())
            if rows or dispatch_wait or combine_wait
        ]


class FaultLedger:
    def __init__(self, scenario: Scenario, rank: int, board: Board, origin_ns: int) -> None:
        self._board = board
        self._origin_ns = origin_ns
        self._rank = rank
        self._node = scenario.topology.node_of(rank)
        self._faults: dict[int, RankFault | Drop] = {
            index: fault
            for index, fault in enumerate(scenario.faults)
            if (isinstance(fault, RankFault) and fault.rank == rank)
            or (isinstance(fault, Drop) and fault.from_rank == rank)
        }
        self._told: set[tuple[int, FaultEvent]] = set()
        self.may_thaw = any(isinstance(f, Freeze) and f.duration for f in self._faults.values())

    def thaw_is_due(self, now_ns: int) -> bool:
        """Stays true until the rank has woken, so a SIGCONT that came too early is repeated."""
        for index, fault in self._faults.items():
            if isinstance(fault, Freeze) and fault.duration:
                fired, undone = self._board.faults[index, [FaultEvent.FIRED, FaultEvent.UNDONE]]
                if (
                    fired
                    and not undone
                    and now_ns + self._origin_ns >= fired + fault.duration * 1e9
                ):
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
    fault: RankFault | ClusterFault | Drop,
    event: FaultEvent,
    time_s: float,
    nodes: list[int],
    rank: int | None = None,
) -> FaultRow:
    phase, layer = (Phase.DISPATCH, 0) if isinstance(fault, Drop) else (fault.phase, fault.layer)
    in_a_step = phase in STEP_PHASES
    return FaultRow(
        fault=index,
        kind=fault.kind,
        event=event.name.lower(),
        time_s=time_s,
        rank=rank,
        nodes=nodes,
        step=fault.step if in_a_step else None,
        layer=layer if in_a_step else None,
        phase=Phase(phase),
    )

"""Decides when each of a rank's faults fires. What each does is in `host`, `corrupt` and `gpu`."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from stress.faults import host
from stress.faults.corrupt import corrupt
from stress.kinds import Phase
from stress.markers.board import Board, FaultEvent, Slot
from stress.scenario import rank_faults as kinds
from stress.scenario.cluster_faults import ClusterFault
from stress.scenario.rank_faults import STEP_PHASES, RankFault
from stress.scenario.route_faults import Drop
from stress.scenario.schema import Scenario
from stress.scenario.serving import Operation

if TYPE_CHECKING:
    from stress.faults.gpu import GpuFaults

# The faults of a step: each one's index, and whether this is the last step in which it fires.
Due = tuple[tuple[int, bool], ...]

# These can be recorded in a CUDA graph, at their exact place. The rest fire between replays.
_CAPTURABLE = (kinds.Hang, kinds.Delay, kinds.Skip, kinds.Corrupt, kinds.Trap, kinds.IllegalAddress)


class Injector:
    def __init__(self, scenario: Scenario, rank: int, board: Board) -> None:
        self._scenario = scenario
        self._rank = rank
        self._board = board
        self._faults: dict[int, RankFault | ClusterFault] = {
            index: fault
            for index, fault in enumerate(scenario.faults)
            if isinstance(fault, ClusterFault)
            or (isinstance(fault, RankFault) and fault.rank == rank)
        }
        self._steps = [
            (index, fault.step, getattr(fault, "last_step", fault.step))
            for index, fault in self._faults.items()
            if fault.phase in STEP_PHASES and not isinstance(fault, kinds.LongContext)
        ]
        # The faults whose place has been passed, and that wait for their operation.
        self._waiting: dict[Operation, int] = {}
        self._gpu: GpuFaults | None = None
        self._flush: Callable[[], None] = lambda: None
        self._drain: Callable[[], None] = lambda: None
        for index, fault in self._faults.items():
            if isinstance(fault, RankFault):
                self._note(index, FaultEvent.ARMED)

    def attach(
        self,
        device: torch.device,
        flush: Callable[[], None],
        drain: Callable[[], None],
        oversend: Callable[[int], object],
    ) -> None:
        """Once init is done. `oversend` dispatches that many tokens over the capacity."""
        self._flush, self._drain = flush, drain
        own = [fault for fault in self._faults.values() if isinstance(fault, RankFault)]
        if device.type == "cuda" and own:
            from stress.faults.gpu import GpuFaults

            self._gpu = GpuFaults(self._scenario, self._board, device, oversend)

    def drops(self) -> list[tuple[int, int, Callable[[], bool]]]:
        """For the route, which alone knows when a message is about to leave."""

        def in_force(index: int, fault: Drop) -> bool:
            due = self._board.slots[Slot.STARTED_STEPS] > fault.step
            if due:
                self._note(index, FaultEvent.FIRED)
            return due

        drops: list[tuple[int, int, Callable[[], bool]]] = []
        for index, fault in enumerate(self._scenario.faults):
            if isinstance(fault, Drop) and fault.from_rank == self._rank:
                self._note(index, FaultEvent.ARMED)
                drops.append((self._rank, fault.to_rank, partial(in_force, index, fault)))
        return drops

    def due_in(self, step: int) -> Due:
        steps = self._steps
        return tuple((i, step == last) for i, first, last in steps if first <= step <= last)

    def fire_at_start(self, phase: Phase) -> None:
        for index, fault in self._faults.items():
            if fault.phase is phase and not isinstance(fault, kinds.CaptureViolation):
                self._fire(index, last=True)

    def fire(self, due: Due, phase: Phase, layer: int) -> bool:
        """Fire what is due before this call. True if the call is to be left out."""
        skips = False
        for index, last in due:
            fault = self._faults[index]
            if (fault.phase, fault.layer) == (phase, layer) and not isinstance(
                fault, kinds.Corrupt
            ):
                self._fire(index, last)
                skips |= isinstance(fault, kinds.Skip)
        return skips

    def tamper(
        self,
        due: Due,
        side: str,
        phase: Phase,
        layer: int,
        rows: torch.Tensor,
        counts: torch.Tensor | None,
        scales: torch.Tensor | None,
    ) -> None:
        for index, _ in due:
            fault = self._faults[index]
            if not isinstance(fault, kinds.Corrupt) or not rows.numel():
                continue
            if (fault.side, fault.phase, fault.layer) == (side, phase, layer):
                self._flush()
                found = corrupt(fault, rows, counts, scales)
                if self._gpu is not None:
                    self._gpu.note_if(index, found)
                elif found:
                    self._note(index, FaultEvent.FIRED)
                    self._note(index, FaultEvent.UNDONE)

    def prompt_started(self, index: int) -> None:
        """A `long_context` fault is in the plan, and has fired once its prompt is in a batch."""
        if index in self._faults:
            self._note(index, FaultEvent.FIRED)

    def end_of(self, operation: Operation) -> None:
        if operation in self._waiting and not torch.cuda.is_current_stream_capturing():
            index = self._waiting.pop(operation)
            fault = self._faults[index]
            assert self._gpu is not None and isinstance(fault, RankFault)
            self._gpu.fire_unseen(index, fault)

    def captured_variants(self) -> list[Due]:
        """Every set of faults that a replayed step can hold, the empty one first."""
        edges = {step for _, first, last in self._steps for step in (first, last, last + 1)}
        return sorted({(), *(self._capturable(self.due_in(step)) for step in edges)})

    def fire_in_capture(self) -> None:
        for index, fault in self._faults.items():
            if isinstance(fault, kinds.CaptureViolation):
                self._note(index, FaultEvent.FIRED)
                torch.cuda.synchronize()

    def fire_between_replays(self, due: Due) -> Due:
        """Returns the rest, which select the graph."""
        captured = self._capturable(due)
        for index, last in due:
            if (index, last) not in captured:
                self._fire(index, last)
        return captured

    def _capturable(self, due: Due) -> Due:
        return tuple(one for one in due if isinstance(self._faults[one[0]], _CAPTURABLE))

    def _fire(self, index: int, last: bool) -> None:
        fault = self._faults[index]
        if isinstance(fault, kinds.KernelFault) and fault.operation is not None:
            self._waiting[fault.operation] = index
            return
        if self._gpu is not None and torch.cuda.is_current_stream_capturing():
            assert isinstance(fault, RankFault)
            self._flush()
            self._gpu.enqueue(index, fault, last)
            return
        # The markers must show exactly how far this rank had come.
        self._drain()
        if isinstance(fault, ClusterFault):
            self._wait_for(index)
        elif self._gpu is not None and fault.needs_gpu:
            self._gpu.fire(index, fault, last, lambda: self._note(index, FaultEvent.FIRED))
        else:
            self._note(index, FaultEvent.FIRED)
            host.fire(fault)
            if last:
                self._note(index, FaultEvent.UNDONE)

    def _wait_for(self, index: int) -> None:
        """The driver fires a cluster fault once every rank stands here."""
        self._board.slots[Slot.GATE] = index + 1
        while not self._board.faults[index, FaultEvent.RELEASED]:
            time.sleep(0.002)
        self._board.slots[Slot.GATE] = 0

    def _note(self, index: int, event: FaultEvent) -> None:
        if not self._board.faults[index, event]:
            self._board.faults[index, event] = time.monotonic_ns()

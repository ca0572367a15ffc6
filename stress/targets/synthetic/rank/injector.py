"""Decides when each of a rank's faults fires. What each does is in its own class."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from stress.faults.cluster_fault import cluster_faults
from stress.faults.rank_fault import Trigger, rank_faults
from stress.fields.steps import STEP_PHASES, Operation
from stress.kinds import Phase
from stress.markers.board import Board, FaultEvent, Slot
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.faults.actions.gpu import GpuActions

# The faults of a step: each one's index, and whether this is the last step in which it fires.
Due = tuple[tuple[int, bool], ...]

# Long enough for a kernel to have run, also on a GPU that other processes share.
_FAULT_LANDS_S = 0.5


class Injector:
    def __init__(self, scenario: Scenario, rank: int, board: Board) -> None:
        self._scenario = scenario
        self._rank = rank
        self._board = board
        self._own = rank_faults(scenario.faults, rank)
        # The rank also stops at each cluster fault, for the driver to fire it.
        indices = sorted([*self._own, *cluster_faults(scenario.faults)])
        self._faults = {index: scenario.faults[index] for index in indices}
        self._steps = [
            (index, fault.step, fault.last_step)
            for index, fault in self._faults.items()
            if fault.phase in (*STEP_PHASES, Phase.SIDE_TRAFFIC)
            and self._trigger(index) is not Trigger.PLAN
        ]
        # The faults whose place has been passed, and that wait for their operation.
        self._waiting: dict[Operation, int] = {}
        self._gpu: GpuActions | None = None
        self._flush: Callable[[], None] = lambda: None
        self._drain: Callable[[], None] = lambda: None
        for index in self._own:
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
        for fault in self._own.values():
            fault.prepare()
        if device.type == "cuda" and self._own:
            from stress.faults.actions.gpu import GpuActions

            deadlines, patience_s = self._scenario.deadlines, self._scenario.patience_s
            # An endless hang outlasts the watchdog and any lingering, but no kernel spins for ever.
            endless_s = deadlines.longest_step_s + max(deadlines.linger or 0, patience_s) + 30
            self._gpu = GpuActions(self._board, device, oversend, endless_s)
            for fault in self._own.values():
                fault.prepare_gpu(self._gpu)

    def drops(self) -> list[tuple[int, int, Callable[[], bool]]]:
        """For the route, which alone knows when a message is about to leave."""

        def in_force(index: int, step: int) -> bool:
            due = self._board.slots[Slot.STARTED_STEPS] > step
            if due:
                self._note(index, FaultEvent.FIRED)
            return due

        drops: list[tuple[int, int, Callable[[], bool]]] = []
        for index, fault in enumerate(self._scenario.faults):
            if (receiver := fault.dropped_receiver) is not None and fault.firing_rank == self._rank:
                self._note(index, FaultEvent.ARMED)
                drops.append((self._rank, receiver, partial(in_force, index, fault.step)))
        return drops

    def due_in(self, step: int) -> Due:
        steps = self._steps
        return tuple((i, step == last) for i, first, last in steps if first <= step <= last)

    def due_in_rebalance(self, step: int) -> Due:
        """The faults of the rebalance before this step. They fire outside any CUDA graph."""
        rebalance = self._scenario.workload.rebalance
        assert rebalance is not None
        return tuple(
            (index, step + rebalance.every > fault.last_step)
            for index, fault in self._own.items()
            if fault.phase is Phase.REBALANCE and fault.step <= step <= fault.last_step
        )

    def fire_at_start(self, phase: Phase) -> None:
        for index, fault in self._faults.items():
            if fault.phase is phase and self._trigger(index) is Trigger.CALL:
                self._fire(index, last=True)

    def fire(self, due: Due, phase: Phase, layer: int) -> bool:
        """Fire what is due before this call. True if the call is to be left out."""
        skips = False
        for index, last in due:
            fault = self._faults[index]
            is_here = (fault.phase, fault.layer) == (phase, layer)
            if is_here and self._trigger(index) is Trigger.CALL:
                self._fire(index, last)
                skips |= index in self._own and self._own[index].skips_call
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
            fault = self._own.get(index)
            if fault is None or not rows.numel():
                continue
            if (fault.tampered_side, fault.phase, fault.layer) == (side, phase, layer):
                self._flush()
                self.fired_if(index, fault.tamper(rows, counts, scales))

    def fired_if(self, index: int, found: torch.Tensor) -> None:
        """For an instant fault. `found` is a bool [1] that says whether it changed anything."""
        if self._gpu is not None:
            self._gpu.note_if(index, found)
        elif found:
            self._note(index, FaultEvent.FIRED)
            self._note(index, FaultEvent.UNDONE)

    def has_fired(self, index: int) -> bool:
        return bool(self._board.faults[index, FaultEvent.FIRED])

    def prompt_started(self, index: int) -> None:
        """A fault that adds a request has fired once its prompt is in a batch."""
        if index in self._faults:
            self._note(index, FaultEvent.FIRED)

    def end_of(self, operation: Operation) -> None:
        """Fail a kernel and make no CUDA call after it, so the next caller meets the error."""
        if operation in self._waiting and not torch.cuda.is_current_stream_capturing():
            index = self._waiting.pop(operation)
            assert self._gpu is not None
            torch.cuda.synchronize()
            # NCCL's watchdog would meet it first, if it had not yet seen the last collective end.
            time.sleep(_FAULT_LANDS_S)
            self._own[index].enqueue(self._gpu, index, last=True)
            time.sleep(_FAULT_LANDS_S)

    def captured_variants(self) -> list[Due]:
        """Every set of faults that a replayed step can hold, the empty one first."""
        edges = {step for _, first, last in self._steps for step in (first, last, last + 1)}
        return sorted({(), *(self._capturable(self.due_in(step)) for step in edges)})

    def fire_in_capture(self) -> None:
        for index, fault in self._own.items():
            if fault.trigger is Trigger.CAPTURE:
                self._note(index, FaultEvent.FIRED)
                fault.act()

    def fire_between_replays(self, due: Due) -> Due:
        """Returns the rest, which select the graph."""
        captured = self._capturable(due)
        for index, last in due:
            if (index, last) not in captured:
                self._fire(index, last)
        return captured

    def _capturable(self, due: Due) -> Due:
        return tuple((i, last) for i, last in due if i in self._own and self._own[i].can_capture)

    def _trigger(self, index: int) -> Trigger:
        return self._own[index].trigger if index in self._own else Trigger.CALL

    def _fire(self, index: int, last: bool) -> None:
        fault = self._own.get(index)
        if fault is not None and fault.awaited_operation is not None:
            self._waiting[fault.awaited_operation] = index
            return
        if self._gpu is not None and torch.cuda.is_current_stream_capturing():
            assert fault is not None
            self._flush()
            fault.enqueue(self._gpu, index, last)
            return
        # The markers must show exactly how far this rank had come.
        self._drain()
        if fault is None:
            self._wait_for(index)
        elif self._gpu is not None and fault.needs_gpu:
            fault.act_on_gpu(self._gpu, index, last, partial(self._note, index, FaultEvent.FIRED))
        else:
            self._note(index, FaultEvent.FIRED)
            fault.act()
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

"""The faults that make the CUDA driver report a real error."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from stress.faults.base import Effect
from stress.faults.rank_fault import GpuFault, Trigger
from stress.fields.steps import Operation
from stress.fields.units import AnyCase, Whole
from stress.kinds import FailureKind, Phase

if TYPE_CHECKING:
    from stress.faults.actions.gpu import GpuActions


class KernelFault(GpuFault):
    effect = Effect.LETHAL
    fails_a_kernel = True
    can_capture = True

    # The kernel is launched at the end of this operation, and nothing waits for it.
    operation: Annotated[Operation, AnyCase] | None = None

    @property
    def awaited_operation(self) -> Operation | None:
        return self.operation

    def act_on_gpu(
        self, gpu: GpuActions, index: int, last: bool, note_fired: Callable[[], None]
    ) -> None:
        import torch

        self.enqueue(gpu, index, last)
        # V1's dispatch would spin on the host for 100 s before it met the error.
        torch.cuda.synchronize()


class Trap(KernelFault):
    """Launches a kernel that executes `trap`."""

    expected_failure = FailureKind.LAUNCH_FAILURE

    kind: Literal["trap"]

    def enqueue(self, gpu: GpuActions, index: int, last: bool) -> None:
        gpu.trap(index)


class IllegalAddress(KernelFault):
    """Launches a kernel that stores to an unmapped address."""

    expected_failure = FailureKind.ILLEGAL_ADDRESS

    kind: Literal["illegal_address"]

    def enqueue(self, gpu: GpuActions, index: int, last: bool) -> None:
        gpu.store_far_away(index)


class CaptureViolation(GpuFault):
    """Waits for the device while a CUDA graph is being captured."""

    phases = (Phase.GRAPH_CAPTURE,)
    effect = Effect.LETHAL
    expected_failure = FailureKind.GRAPH_CAPTURE
    trigger = Trigger.CAPTURE

    kind: Literal["capture_violation"]
    phase: Annotated[Phase, AnyCase] = Phase.GRAPH_CAPTURE

    def act(self) -> None:
        import torch

        torch.cuda.synchronize()


class TmaDescriptor(GpuFault):
    """Asks the driver for a TMA descriptor whose outer `stride` is this many bytes."""

    effect = Effect.LETHAL
    expected_failure = FailureKind.TMA_DESCRIPTOR

    kind: Literal["tma_descriptor"]
    # What an int32 element count of 3 * 2**30 becomes as a BF16 byte stride.
    stride: Annotated[Whole, Field(ge=0, lt=2**64)] = 2305843007066210304

    def prepare_gpu(self, gpu: GpuActions) -> None:
        gpu.driver()

    def act_on_gpu(
        self, gpu: GpuActions, index: int, last: bool, note_fired: Callable[[], None]
    ) -> None:
        note_fired()
        gpu.encode_descriptor(self.stride)

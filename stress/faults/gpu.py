"""The faults that make the real driver or library fail. All end with the rank's process."""

import time
from collections.abc import Callable
from typing import Any

import torch

from stress.errors import CannotStart
from stress.faults import gpu_kernels as kernels
from stress.markers.board import Board, FaultEvent, Slot
from stress.scenario import rank_faults as kinds
from stress.scenario.rank_faults import RankFault
from stress.scenario.schema import Scenario

_BLOCK_THREADS = 1024
_SMALLEST_FILL_BYTES = 2**21
# Long enough for a kernel to have run, also on a GPU that other processes share.
_FAULT_LANDS_S = 0.5


class GpuFaults:
    def __init__(
        self,
        scenario: Scenario,
        board: Board,
        device: torch.device,
        oversend: Callable[[int], object],
    ) -> None:
        self._board = board
        self._device = device
        self._oversend = oversend
        self._events = torch.from_numpy(board.faults)
        self._true = torch.ones(1, dtype=torch.bool, device=device)
        self._side_stream = torch.cuda.Stream(device)
        self._filling: list[torch.Tensor] = []
        deadlines = scenario.deadlines
        # An endless hang outlasts the watchdog and any lingering, but no kernel spins for ever.
        self._endless_s = deadlines.step + max(deadlines.linger or 0, scenario.patience_s) + 30
        if any(isinstance(fault, kinds.TmaDescriptor) for fault in scenario.faults):
            _driver()
        # Compiling at the moment of firing would itself look like a stall.
        for warps in (1, _BLOCK_THREADS // 32):
            kernels.spin[(1,)](self._events, 0, 0, 0, num_warps=warps)
        kernels.note_if[(1,)](self._events, 0, self._true)
        kernels.trap[(1,)](0)
        kernels.store_far_away[(1,)](self._true, 0)

    def note_if(self, index: int, found: torch.Tensor) -> None:
        """Record on the stream that an instant fault fired, if it `found` something to act on."""
        kernels.note_if[(1,)](self._events[index], 1, found)

    def enqueue(self, index: int, fault: RankFault, last: bool) -> None:
        """Put a fault on the stream, where it fires when the stream comes to it."""
        if isinstance(fault, kinds.Hang | kinds.Delay):
            duration_ns = round((fault.duration or self._endless_s) * 1e9)
            kernels.spin[(1,)](self._events[index], 1, int(last), duration_ns, num_warps=1)
        elif isinstance(fault, kinds.Trap | kinds.IllegalAddress):
            # In a launch of its own, since a failed kernel's stores may never land.
            kernels.spin[(1,)](self._events[index], 1, 0, 0, num_warps=1)
            if isinstance(fault, kinds.Trap):
                kernels.trap[(1,)](1)
            else:
                kernels.store_far_away[(1,)](self._true, 1)
        else:
            self.note_if(index, self._true)

    def fire(
        self, index: int, fault: RankFault, last: bool, note_fired: Callable[[], None]
    ) -> None:
        """Fire a fault now. The stream is empty."""
        if isinstance(fault, kinds.Trap | kinds.IllegalAddress):
            self.enqueue(index, fault, last)
            # V1's dispatch would spin on the host for 100 s before it met the error.
            torch.cuda.synchronize()
        elif isinstance(fault, kinds.SmContention):
            self._contend(index, fault, last)
        elif isinstance(fault, kinds.FillMemory):
            self._fill(fault.level, note_fired)
        else:
            note_fired()
        if isinstance(fault, kinds.TmaDescriptor):
            self._encode_descriptor(fault.stride)
        elif isinstance(fault, kinds.OverCapacity):
            self._oversend(fault.extra)

    def fire_unseen(self, index: int, fault: RankFault) -> None:
        """Fail a kernel and make no CUDA call after it, so that the next caller meets the error."""
        torch.cuda.synchronize()
        # NCCL's watchdog would meet it first, if it had not yet seen the last collective end.
        time.sleep(_FAULT_LANDS_S)
        self.enqueue(index, fault, last=True)
        time.sleep(_FAULT_LANDS_S)

    def _contend(self, index: int, fault: kinds.SmContention, last: bool) -> None:
        """One block on an SM keeps DeepEP's off it. On all SMs, they take every thread."""
        card = torch.cuda.get_device_properties(self._device)
        blocks = card.multi_processor_count * card.max_threads_per_multi_processor // _BLOCK_THREADS
        if fault.sms is not None and fault.sms < card.multi_processor_count:
            blocks = fault.sms
        with torch.cuda.stream(self._side_stream):
            arguments = (self._events[index], 1, int(last), round(fault.duration * 1e9))
            kernels.spin[(blocks,)](*arguments, num_warps=_BLOCK_THREADS // 32)
        while not self._board.faults[index, FaultEvent.FIRED] and not self._side_stream.query():
            time.sleep(0.0001)

    def _fill(self, level: float, note_fired: Callable[[], None]) -> None:
        """It does not fire if the card is that full already."""
        # Cached blocks would let the rank go on as if the card were not full.
        torch.cuda.empty_cache()
        size = 2**62
        while size >= _SMALLEST_FILL_BYTES:
            free, total = torch.cuda.mem_get_info(self._device)
            size = min(size, free - round((1 - level) * total)) // 2**21 * 2**21
            try:
                if size > 0:
                    self._filling.append(torch.empty(size, dtype=torch.uint8, device=self._device))
                    note_fired()
            except torch.OutOfMemoryError:
                size //= 2
            self._board.slots[Slot.GPU_BYTES] = torch.cuda.memory_reserved()

    def _encode_descriptor(self, stride: int) -> None:
        driver = _driver()
        memory = torch.empty(64, 64, dtype=torch.bfloat16, device=self._device)
        result, _ = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            memory.data_ptr(),
            [driver.cuuint64_t(64), driver.cuuint64_t(1)],
            [driver.cuuint64_t(stride)],
            [driver.cuuint32_t(64), driver.cuuint32_t(1)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if result != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(
                f"cuTensorMapEncodeTiled failed with {result.name} for a stride of {stride} bytes"
            )


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CannotStart("fault tma_descriptor needs the cuda-bindings package") from error
    return driver

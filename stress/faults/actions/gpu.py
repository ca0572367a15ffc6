"""What a fault can do to a rank's GPU. Every effect ends with the rank's process."""

import time
from collections.abc import Callable
from typing import Any

import torch

from stress.errors import CannotStart
from stress.faults.actions import gpu_kernels as kernels
from stress.markers.board import Board, FaultEvent, Slot

_BLOCK_THREADS = 1024
_SMALLEST_FILL_BYTES = 2**21


class GpuActions:
    """`index` is a fault's place in `faults`, and `last` says whether this is its last step."""

    def __init__(
        self,
        board: Board,
        device: torch.device,
        oversend: Callable[[int], object],
        endless_s: float,
    ) -> None:
        """`oversend` dispatches that many tokens over the capacity. `endless_s` bounds a hang."""
        self._board = board
        self._device = device
        self.oversend = oversend
        self._events = torch.from_numpy(board.faults)
        self._true = torch.ones(1, dtype=torch.bool, device=device)
        self._side_stream = torch.cuda.Stream(device)
        self._filling: list[torch.Tensor] = []
        self._endless_s = endless_s
        # Compiling at the moment of firing would itself look like a stall.
        for warps in (1, _BLOCK_THREADS // 32):
            kernels.spin[(1,)](self._events, 0, 0, 0, num_warps=warps)
        kernels.note_if[(1,)](self._events, 0, self._true)
        kernels.trap[(1,)](0)
        kernels.store_far_away[(1,)](self._true, 0)

    def note_if(self, index: int, found: torch.Tensor) -> None:
        """Record on the stream that an instant fault fired, if it `found` something to act on."""
        kernels.note_if[(1,)](self._events[index], 1, found)

    def note(self, index: int) -> None:
        self.note_if(index, self._true)

    def spin(self, index: int, last: bool, duration_s: float | None) -> None:
        duration_ns = round((duration_s or self._endless_s) * 1e9)
        kernels.spin[(1,)](self._events[index], 1, int(last), duration_ns, num_warps=1)

    def trap(self, index: int) -> None:
        self._note_before_failing(index)
        kernels.trap[(1,)](1)

    def store_far_away(self, index: int) -> None:
        self._note_before_failing(index)
        kernels.store_far_away[(1,)](self._true, 1)

    def _note_before_failing(self, index: int) -> None:
        """It has a launch of its own, since a failed kernel's stores may never land."""
        kernels.spin[(1,)](self._events[index], 1, 0, 0, num_warps=1)

    def contend(self, index: int, last: bool, duration_s: float, sms: int | None) -> None:
        """One block on an SM keeps DeepEP's off it. On all SMs, they take every thread."""
        card = torch.cuda.get_device_properties(self._device)
        blocks = card.multi_processor_count * card.max_threads_per_multi_processor // _BLOCK_THREADS
        if sms is not None and sms < card.multi_processor_count:
            blocks = sms
        with torch.cuda.stream(self._side_stream):
            arguments = (self._events[index], 1, int(last), round(duration_s * 1e9))
            kernels.spin[(blocks,)](*arguments, num_warps=_BLOCK_THREADS // 32)
        while not self._board.faults[index, FaultEvent.FIRED] and not self._side_stream.query():
            time.sleep(0.0001)

    def fill(self, level: float, note_fired: Callable[[], None]) -> None:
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

    def encode_descriptor(self, stride: int) -> None:
        driver = self.driver()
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

    @staticmethod
    def driver() -> Any:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise CannotStart("fault tma_descriptor needs the cuda-bindings package") from error
        return driver

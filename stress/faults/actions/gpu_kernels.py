# mypy: ignore-errors
"""The kernels of the GPU faults. With `live` 0 each does nothing, so it can be compiled early."""

import triton
import triton.language as tl

from stress.markers.board import FaultEvent
from stress.markers.clock_kernel import now_ns

_FIRED = tl.constexpr(int(FaultEvent.FIRED))
_UNDONE = tl.constexpr(int(FaultEvent.UNDONE))


@triton.jit(do_not_specialize=["live", "last", "duration_ns"])
def spin(events, live, last, duration_ns: tl.int64):
    """The last program to start says that the fault is in force."""
    if live:
        speaks = tl.program_id(0) == tl.num_programs(0) - 1
        tl.store(events + _FIRED, 1, mask=speaks)
        now = now_ns()
        end = now + duration_ns
        while now < end:
            now = now_ns()
        tl.store(events + _UNDONE, 1, mask=speaks & (last != 0))


@triton.jit(do_not_specialize=["live"])
def note_if(events, live, found):
    if (live != 0) & (tl.load(found) != 0):
        tl.store(events + _FIRED, 1)
        tl.store(events + _UNDONE, 1)


@triton.jit(do_not_specialize=["live"])
def trap(live):
    if live:
        tl.inline_asm_elementwise("trap; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["live"])
def store_far_away(base, live):
    if live:
        tl.store(base + (1 << 44), 1)

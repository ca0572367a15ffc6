# mypy: ignore-errors
"""The GPU's clock, for kernels that write markers and kernels that wait."""

import triton
import triton.language as tl


@triton.jit
def now_ns():
    """All threads of a warp get the same reading, so that they can share out a record's words."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 low, high;
        mov.u64 $0, %globaltimer;
        mov.b64 {low, high}, $0;
        shfl.sync.idx.b32 low, low, 0, 31, -1;
        shfl.sync.idx.b32 high, high, 0, 31, -1;
        mov.b64 $0, {low, high};
        }""",
        "=l", [], dtype=tl.int64, is_pure=False, pack=1,
    )  # fmt: skip

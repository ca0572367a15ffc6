# mypy: ignore-errors
"""The GPU's clock, for kernels that write markers and kernels that wait."""

import triton
import triton.language as tl


@triton.jit
def now_ns():
    return tl.inline_asm_elementwise(
        "mov.u64 $0, %globaltimer;", "=l", [], dtype=tl.int64, is_pure=False, pack=1
    )

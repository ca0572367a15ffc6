# mypy: ignore-errors
"""Sets a word in pinned memory. A copy could queue behind another stream's, and hold it up."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["value"])
def set_word(word, value):
    tl.store(word, value.to(tl.int64))

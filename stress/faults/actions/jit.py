# mypy: ignore-errors
"""A real run of Triton's compiler, from Python source through LLVM and `ptxas` to a GPU binary."""

import os

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_ALWAYS_COMPILE = "TRITON_ALWAYS_COMPILE"
_TILE = tl.constexpr(64)
# What a rank with no GPU compiles for.
_HOPPER = GPUTarget("cuda", 90, 32)


def _gated_projection(x, gate, up, out, tiles):
    """One tile of the first half of an expert."""
    tile = tl.arange(0, _TILE)[:, None] * _TILE + tl.arange(0, _TILE)[None, :]
    gated = tl.zeros((_TILE, _TILE), tl.float32)
    linear = tl.zeros((_TILE, _TILE), tl.float32)
    for index in range(tiles):
        at = index * _TILE * _TILE + tile
        rows = tl.load(x + at)
        gated += tl.dot(rows, tl.load(gate + at))
        linear += tl.dot(rows, tl.load(up + at))
    tl.store(out + tile, (gated * linear / (1 + tl.exp(-gated))).to(tl.float16))


def compile_afresh() -> None:
    """A rank that has a GPU also loads the kernel and launches it.

    The kernel is the same each time, so that Triton's cache on disk does not grow. That cache is
    passed over, and a new `jit` object has nothing in memory.
    """
    kernel, before = triton.jit(_gated_projection), os.environ.get(_ALWAYS_COMPILE)
    os.environ[_ALWAYS_COMPILE] = "1"
    try:
        if torch.cuda.is_initialized():
            tensors = torch.zeros(4, 2, _TILE.value**2, dtype=torch.float16, device="cuda")
            kernel[(1,)](*tensors, 2)
        else:
            signature = dict.fromkeys(("x", "gate", "up", "out"), "*fp16") | {"tiles": "i32"}
            triton.compile(ASTSource(kernel, signature), target=_HOPPER)
    finally:
        if before is None:
            del os.environ[_ALWAYS_COMPILE]
        else:
            os.environ[_ALWAYS_COMPILE] = before

"""Plain PyTorch in place of what the engines get from compiled kernels and from NCCL."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def run_experts(rows: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Sums each row's weighted SwiGLU experts. An id of -1 is an expert of another rank."""
    total = torch.zeros_like(rows)
    for expert in range(len(w13)):
        row, choice = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(rows[row], w13[expert]).chunk(2, dim=-1)
        output = F.linear(F.silu(gate) * up, w2[expert]) * weights[row, choice, None]
        total.index_add_(0, row, output.to(total.dtype))
    return total


def all_gather_rows(rows: Tensor, sizes: list[int] | None, group: dist.ProcessGroup) -> Tensor:
    """Joins the rows of all ranks, where rank r has `sizes[r]`. Gloo gathers only equal shapes."""
    sizes = sizes or [len(rows)] * group.size()
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


def reduce_scatter_rows(rows: Tensor, sizes: list[int] | None, group: dist.ProcessGroup) -> Tensor:
    """Sums `rows` over all ranks, and returns the `sizes[r]` rows that belong to this rank r."""
    total = rows.clone()
    dist.all_reduce(total, group=group)
    return total.split(sizes or len(total) // group.size())[group.rank()]

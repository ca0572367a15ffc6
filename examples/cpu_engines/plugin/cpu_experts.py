"""Plain PyTorch in place of either engine's fused MoE kernel."""

import torch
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

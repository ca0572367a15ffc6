"""Another EP library under test: `epstress run examples/gather-backend.yaml`.

It gathers every token on every rank, keeps the rows for its own experts, and sums with an
all-reduce. It runs on CPUs and delivers one row for each token and expert.
"""

import torch
import torch.distributed as dist

from stress.api import Batch, Exchange, Received, Setup


class Gather(Exchange):
    protocol_version = 1
    needs_gpu = False
    layout = "expert"

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.group = setup.join("gloo")

    def dispatch(self, batch: Batch):
        setup = self.setup
        x, weights = self.gather(batch.x), self.gather(batch.topk_weights)
        # Padding rows are zeros, so 1 is added to the indices on the way.
        topk_idx = self.gather(batch.topk_idx + 1) - 1
        local = setup.rank * setup.experts_per_rank + torch.arange(setup.experts_per_rank)
        chosen = topk_idx == local[:, None, None]
        # For each expert, the tokens that chose it come first. The rest are not counted.
        order = chosen.any(dim=2).int().argsort(dim=1, descending=True, stable=True)
        received = Received(
            x=x.view(torch.uint8)[order].view(x.dtype),
            scales=None if batch.scales is None else self.gather(batch.scales)[order],
            counts=chosen.any(dim=2).sum(dim=1),
            handle=(order, (chosen * weights).sum(dim=2).gather(1, order)),
        )
        return lambda: received

    def combine(self, rows: torch.Tensor, batch: Batch, received: Received):
        order, weights = received.handle
        weighted = torch.where(weights[..., None] > 0, rows.float() * weights[..., None], 0)
        total = torch.zeros(rows.shape[1:]).index_add_(0, order.flatten(), weighted.flatten(0, 1))
        work = dist.all_reduce(total, group=self.group, async_op=True)

        def complete() -> torch.Tensor:
            work.wait()
            return total[self.setup.rank * self.setup.max_tokens :][: len(batch.x)].bfloat16()

        return complete

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's rows, each rank's padded to the capacity."""
        setup = self.setup
        padded = torch.zeros(setup.max_tokens, tensor.shape[1], dtype=tensor.dtype)
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded.view(torch.uint8)) for _ in range(setup.num_ranks)]
        dist.all_gather(parts, padded.view(torch.uint8), self.group)
        return torch.cat(parts).view(tensor.dtype)

"""A user's back end in the `token` layout, with every optional member of the first release."""

import torch
import torch.distributed as dist

from stress.api import PROTOCOL_VERSION, Batch, CannotStart, Exchange, Received, Setup


class Tokens(Exchange):
    protocol_version = 1
    needs_gpu = False
    layout = "token"
    casts_to_fp8 = False

    def __init__(self, setup: Setup):
        super().__init__(setup)
        if setup.options.get("refuse"):
            raise CannotStart(f"asked to refuse, under protocol {PROTOCOL_VERSION}")
        self.group = setup.join("gloo")

    def dispatch(self, batch: Batch):
        setup = self.setup
        parts = [None] * setup.num_ranks
        dist.all_gather_object(parts, (batch.x, batch.topk_idx, batch.topk_weights), self.group)
        x, topk_idx, weights = (torch.cat(column) for column in zip(*parts, strict=True))
        local = topk_idx - setup.rank * setup.experts_per_rank
        here = (local >= 0) & (local < setup.experts_per_rank)
        kept = here.any(dim=1)
        received = Received(
            x=x[kept],
            topk_idx=torch.where(here, local, -1)[kept],
            topk_weights=(weights * here)[kept],
            handle=(kept, sum(len(part[0]) for part in parts[: setup.rank])),
        )
        return lambda: received

    def combine(self, rows: torch.Tensor, batch: Batch, received: Received):
        kept, first = received.handle
        total = torch.zeros(len(kept), self.setup.hidden, device=self.setup.device)
        total[kept] = rows.float()
        dist.all_reduce(total, group=self.group)
        return lambda: total[first : first + len(batch.x)].bfloat16()

    def masked(self):
        return None

    def device_counters(self):
        return {}

    def versions(self):
        return {"tokens": self.setup.options["version"]}

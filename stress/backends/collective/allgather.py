"""`gloo` and `nccl` on route `allgather`: every token goes to every rank, as the engines default.

Both collectives take equal parts, so each rank's part is padded to the largest batch.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
import torch.distributed as dist

from stress.backends.collective.direct import join_group, nccl_versions, pack_rows, unpack_rows
from stress.backends.protocol import Batch, Exchange, Received, Setup

# Newer versions of torch warn of the older names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _AllGather(Exchange):
    library: ClassVar[str]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._group = join_group(setup, self.library)

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        setup, own = self.setup, pack_rows(batch)
        counts = torch.empty(setup.num_ranks, dtype=torch.int64, device=setup.device)
        _all_gather(counts, counts.new_tensor([len(own)]), self._group)
        part = max(1, int(counts.max()))
        padded = own.new_zeros((part, own.shape[1]))
        padded[: len(own)] = own
        rows = own.new_empty((setup.num_ranks * part, own.shape[1]))
        work = _all_gather(rows, padded, self._group, async_op=True)

        def keep_own() -> Received:
            work.wait()
            # A packed row ends in K indices and K weights, of four bytes each.
            slots = 4 * setup.num_topk
            experts = rows[:, -2 * slots : -slots].contiguous().view(torch.int32)
            real = torch.arange(part, device=setup.device) < counts[:, None]
            wanted = (experts // setup.experts_per_rank == setup.rank).any(dim=1)
            kept = (wanted & real.flatten()).nonzero()[:, 0]
            return unpack_rows(rows.index_select(0, kept), setup, (kept, part))

        return keep_own

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        kept, part = received.handle
        addends = rows.new_zeros((self.setup.num_ranks * part, self.setup.hidden))
        addends[kept] = rows
        sums = rows.new_empty((part, self.setup.hidden))
        work = _reduce_scatter(sums, addends, group=self._group, async_op=True)

        def wait() -> torch.Tensor:
            work.wait()
            return sums[: len(batch.x)]

        return wait


class GlooAllGather(_AllGather):
    library = "gloo"
    needs_gpu = False


class NcclAllGather(_AllGather):
    library = "nccl"

    def versions(self) -> Mapping[str, str]:
        return nccl_versions()

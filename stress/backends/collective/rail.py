"""`gloo` and `nccl` on route `rail`, the path of DeepEP's cross-node kernels.

Counts go first. Then each token goes once to each node that it has an expert on, to the rank with
the sender's local index, which forwards it inside that node. Combine returns the same way, and the
forwarder sums its node's rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from stress.backends.collective.direct import join_group, nccl_versions, pack_rows, unpack_rows
from stress.backends.collective.rail_hops import GlooHops, Hop, Hops, NcclHops
from stress.backends.protocol import Batch, Exchange, Received, Setup


@dataclass(frozen=True)
class _Leg:
    """One hop of a dispatch, which combine retraces."""

    peers: Sequence[int]
    # For each row that left, grouped by peer: its index among the rows that this rank held.
    picked: torch.Tensor
    sent: list[int]
    received: list[int]


class _Rail(Exchange):
    library: ClassVar[str]
    hops: ClassVar[type[Hops]]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._hops = self.hops(setup, join_group(setup, self.library))
        size = setup.ranks_per_node
        first = setup.rank - setup.rank % size
        self._rail = range(setup.rank % size, setup.num_ranks, size)
        self._node = range(first, first + size)

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        # [T, nodes, ranks of a node]
        goes_to = self._destinations(batch.topk_idx).unflatten(1, (len(self._rail), -1))
        to_node = goes_to.any(dim=2)
        counts = torch.cat([to_node.sum(dim=0)[:, None], goes_to.sum(dim=0)], dim=1)
        by_source = self._swap_counts(Hop.COUNTS_RAIL, self._rail, counts)
        to_forward = by_source[:, 1:].sum(dim=0)
        forwarded = self._swap_counts(Hop.COUNTS_NODE, self._node, to_forward[:, None])
        across = _leg(self._rail, to_node, counts[:, 0], by_source[:, 0])
        packed = pack_rows(batch)
        arriving = self._send_out(Hop.DISPATCH_RAIL, across, packed)
        # DeepEP's receivers wait for their node's forwarders while its own waits on the rail.
        due = dict(zip(self._node, forwarded[:, 0].tolist(), strict=True))
        self._hops.expect(Hop.DISPATCH_NODE, due, packed)

        def forward() -> Received:
            rows = arriving()
            wanted = self._destinations(self._experts_of(rows))
            wanted = wanted[:, self._node.start : self._node.stop]
            inside = _leg(self._node, wanted, to_forward, forwarded[:, 0])
            arrived = self._send_out(Hop.DISPATCH_NODE, inside, rows)()
            return unpack_rows(arrived, self.setup, (across, inside))

        return forward

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        across, inside = received.handle
        node_sums = self._send_back(Hop.COMBINE_NODE, inside, rows, sum(across.received))
        return lambda: self._send_back(Hop.COMBINE_RAIL, across, node_sums(), len(batch.x))()

    def _destinations(self, topk_idx: torch.Tensor) -> torch.Tensor:
        """Bool [T, R]."""
        setup = self.setup
        goes_to = torch.zeros(len(topk_idx), setup.num_ranks, dtype=torch.bool, device=setup.device)
        return goes_to.scatter_(1, topk_idx // setup.experts_per_rank, True)

    def _experts_of(self, rows: torch.Tensor) -> torch.Tensor:
        """Int64 [N, K]. A packed row ends in K indices and K weights, of four bytes each."""
        slots = self.setup.num_topk
        indices = rows.new_empty((len(rows), slots), dtype=torch.int32)
        if len(rows):
            indices.view(torch.uint8).copy_(rows[:, -8 * slots : -4 * slots])
        return indices.long()

    def _swap_counts(self, hop: Hop, peers: Sequence[int], counts: torch.Tensor) -> torch.Tensor:
        one_each = [1] * len(peers)
        return self._start(hop, peers, counts, one_each, one_each)()

    def _send_out(self, hop: Hop, leg: _Leg, rows: torch.Tensor) -> Callable[[], torch.Tensor]:
        return self._start(hop, leg.peers, rows.index_select(0, leg.picked), leg.sent, leg.received)

    def _send_back(
        self, hop: Hop, leg: _Leg, rows: torch.Tensor, sums: int
    ) -> Callable[[], torch.Tensor]:
        arriving = self._start(hop, leg.peers, rows, leg.received, leg.sent)

        def add_up() -> torch.Tensor:
            total = rows.new_zeros((sums, self.setup.hidden), dtype=torch.float32)
            return total.index_add_(0, leg.picked, arriving().float()).bfloat16()

        return add_up

    def _start(
        self,
        hop: Hop,
        peers: Sequence[int],
        rows: torch.Tensor,
        sent: list[int],
        received: list[int],
    ) -> Callable[[], torch.Tensor]:
        outgoing = dict(zip(peers, rows.contiguous().split(sent), strict=True))
        finish = self._hops.start(hop, outgoing, dict(zip(peers, received, strict=True)))
        return lambda: torch.cat(finish())


def _leg(
    peers: Sequence[int], goes_to: torch.Tensor, sent: torch.Tensor, received: torch.Tensor
) -> _Leg:
    return _Leg(peers, goes_to.T.nonzero()[:, 1], sent.tolist(), received.tolist())


class GlooRail(_Rail):
    library = "gloo"
    hops = GlooHops
    needs_gpu = False


class NcclRail(_Rail):
    library = "nccl"
    hops = NcclHops

    def versions(self) -> Mapping[str, str]:
        return nccl_versions()

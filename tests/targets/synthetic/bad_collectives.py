"""Gloo with a sound exchange, whose other collectives go wrong on rank 1 in step 2 of 2 layers."""

import time

import torch
import torch.distributed as dist

from stress.backends.collective.direct import GlooDirect


class _SpoilsSideTraffic(GlooDirect):
    def __init__(self, setup):
        super().__init__(setup)
        real, calls = dist.all_to_all_single, []

        def all_to_all(received, sent, *arguments, **options):
            # Only side traffic is int32. Its first call is the warm-up's.
            calls.extend([None] * (sent.dtype == torch.int32))
            if setup.rank == 1 and sent.dtype == torch.int32 and len(calls) == 6:
                received = self.spoil(received)
            return real(received, sent, *arguments, **options)

        dist.all_to_all_single = all_to_all


class LeavesOutAResult(_SpoilsSideTraffic):
    def spoil(self, received):
        return torch.empty_like(received)


class Hangs(_SpoilsSideTraffic):
    def spoil(self, received):
        time.sleep(3600)


class Miscounts(GlooDirect):
    """The loads of the first rebalance after the warm-up's are off by one."""

    def __init__(self, setup):
        super().__init__(setup)
        real, calls = dist.all_reduce, []

        def all_reduce(sums, **options):
            real(sums, **options)
            calls.append(None)
            sums[0] += setup.rank == 1 and len(calls) == 2

        dist.all_reduce = all_reduce


class SlowAfterAVote(GlooDirect):
    """Rank 1 is held up once every rank has said that the new weights have come."""

    def __init__(self, setup):
        super().__init__(setup)
        real = dist.all_reduce

        def all_reduce(votes, **options):
            real(votes, **options)
            if setup.rank == 1 and votes.tolist() == [setup.num_ranks]:
                time.sleep(3)

        dist.all_reduce = all_reduce

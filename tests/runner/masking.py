"""A back end that can go on without its peers, for two ranks. Its options say when it does."""

import time

import torch

from examples.gather_backend import Gather


class Masking(Gather):
    """From step `mask_from` to `mask_until`, the `maskers` drop their peer although it is there.

    When the peer really goes, the rank drops it too, or with `waits` spins for ever.
    """

    def __init__(self, setup):
        super().__init__(setup)
        self.options, self.peer = setup.options, 1 - setup.rank
        # The warm-up has two rounds, and the tests have one layer.
        self.step, self.alone, self.told = -3, False, False

    def drops(self, rank):
        first, last = self.options.get("mask_from", 99), self.options.get("mask_until", 99)
        return rank in self.options.get("maskers", ()) and first <= self.step <= last

    def masked(self):
        masks = self.alone or (self.drops(self.setup.rank) and not self.told)
        self.told = bool(self.options.get("tells_once"))
        return torch.eye(2, dtype=torch.int32)[self.peer] * masks

    def dispatch(self, batch):
        self.step += 1
        self.told = False
        return super().dispatch(batch)

    def gather(self, tensor):
        try:
            if not self.alone:
                return super().gather(tensor)
        except RuntimeError:
            if self.options.get("waits"):
                time.sleep(3600)
            self.alone = True
        everyone = tensor.new_zeros(2, self.setup.max_tokens, tensor.shape[1])
        everyone[self.setup.rank, : len(tensor)] = tensor
        return everyone.flatten(0, 1)

    def combine(self, rows, batch, received):
        order, weights = received.handle
        if self.alone:
            total = torch.zeros(rows.shape[1:])
            total.index_add_(0, order.flatten(), (rows * weights[..., None]).flatten(0, 1))
            return lambda: total.chunk(2)[self.setup.rank][: len(batch.x)].bfloat16()
        if self.drops(self.peer):
            weights.mul_(order // self.setup.max_tokens != self.peer)
        return super().combine(rows, batch, received)

"""Gloo with a bug that only ranks which have made many calls can meet."""

import dataclasses

import torch

from stress.backends.collective.direct import GlooDirect


class CountsInFourBits(GlooDirect):
    """Its last row loses a bit in the call in which its count of calls wraps."""

    calls = 0

    def dispatch(self, batch):
        self.calls = (self.calls + 1) % 16
        if not self.calls:
            batch = dataclasses.replace(batch, x=batch.x.clone())
            batch.x.view(torch.uint8)[-1, -2] ^= 1
        return super().dispatch(batch)

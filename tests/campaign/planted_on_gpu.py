"""DeepEP's low-latency kernels with a bug, which `backend_options.bug` names."""

import dataclasses

import torch

from stress.backends.deepep_ll.exchange import LowLatency
from stress.backends.deepep_ll.spec import LowLatencyOptions

# About 100 us.
_SLOW_CYCLES = 200_000
_LEAK_BYTES = 32 * 2**20


class Planted(LowLatency):
    def __init__(self, setup):
        defaults = LowLatencyOptions().model_dump()
        super().__init__(dataclasses.replace(setup, options={**defaults, **setup.options}))
        self.bug, self.kept = setup.options["bug"], []

    def dispatch(self, batch):
        if self.bug == "altered" and len(batch.x) == self.setup.max_tokens:
            batch = dataclasses.replace(batch, x=batch.x.clone())
            batch.x.view(torch.uint8)[-1, -2] ^= 1
        if self.bug == "slow":
            torch.cuda._sleep(_SLOW_CYCLES)
        if self.bug == "leak":
            self.kept.append(batch.x.new_empty(_LEAK_BYTES, dtype=torch.uint8))
        return super().dispatch(batch)

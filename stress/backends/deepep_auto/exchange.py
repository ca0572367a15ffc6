"""`deepep-auto`: V1's normal kernels when any rank prefills, else its low-latency ones.

As in SGLang, both work in one buffer.
"""

import dataclasses
from collections.abc import Callable, Mapping

import torch

from stress.backends.deepep.exchange import Normal
from stress.backends.deepep_common import install
from stress.backends.deepep_ll.exchange import LowLatency
from stress.backends.protocol import Batch, Exchange, Received, Setup


class Auto(Exchange):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = {**setup.options, "enable_shrink": False}
        self._low_latency = LowLatency(dataclasses.replace(setup, options=options), connect=False)
        self._normal = Normal(dataclasses.replace(setup, cuda_graph=False), connect=False)
        ours, theirs = self._normal.buffer_arguments, self._low_latency.buffer_arguments
        larger = {key: max(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()}
        self._buffer = install.connect(setup, {**ours, **theirs, **larger})
        self._normal.buffer = self._low_latency.buffer = self._buffer
        self._mode: Exchange = self._low_latency

    def for_step(self, prefill: bool) -> Exchange:
        if self._mode is self._normal and not prefill:
            # The low-latency kernels need zeros where the normal ones have written.
            setup = self.setup
            self._buffer.clean_low_latency_buffer(setup.max_tokens, setup.hidden, setup.num_experts)
        self._mode = self._normal if prefill else self._low_latency
        return self._mode

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        return self._mode.dispatch(batch)

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        return self._mode.combine(rows, batch, received)

    def versions(self) -> Mapping[str, str]:
        return install.versions()

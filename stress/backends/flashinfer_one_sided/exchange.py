"""`flashinfer-one-sided`: senders write into their peers' memory, and later read the sums' parts.

Dispatch leaves each sender's rows in a region of its own, with global expert ids and with gaps
between the regions. They are gathered to the front here, and put back for combine.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stress.backends import libraries
from stress.backends.collective.direct import join_group
from stress.backends.protocol import Batch, Exchange, Received, Setup
from stress.errors import CannotStart

_EMPTY_ROW = -1
_SPARE_BYTES = 256


class OneSided(Exchange):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._moe_ep = libraries.load("flashinfer.moe_ep")
        if not hasattr(self._moe_ep, "NVLinkOneSidedConfig"):
            raise CannotStart("this FlashInfer has no NVLinkOneSidedConfig: install 0.7.8 or later")
        _require_nvlink(setup)
        group = join_group(setup, "gloo")
        # A workspace holds one batch from its dispatch to its combine.
        ends = [self._connect(group, microbatch) for microbatch in range(setup.microbatches)]
        self._ends = itertools.cycle(ends)

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        end = next(self._ends)
        arrived = end.dispatch(
            batch.x, batch.topk_idx, batch.topk_weights, hidden_states_scale=batch.scales
        )
        return lambda: self._gathered(end, arrived)

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        end, order = received.handle
        # Straight into the workspace, in place of the copy that the library would make.
        in_place = end.get_combine_input_buffer(rows.dtype).index_copy_(0, order, rows)
        combined = end.combine(in_place)
        return lambda: combined

    def versions(self) -> Mapping[str, str]:
        return libraries.installed("flashinfer-python", "apache-tvm-ffi")

    def _connect(self, group: Any, microbatch: int) -> Any:
        moe_ep, setup = self._moe_ep, self.setup
        formats = libraries.load("flashinfer.fused_moe").QuantFormat
        return moe_ep.create_communication(
            moe_ep.BootstrapConfig(
                setup.num_ranks, setup.rank, device=setup.device.index, process_group=group
            ),
            moe_ep.MoEEpCommParams(
                setup.num_experts,
                setup.num_topk,
                setup.max_tokens,
                setup.hidden,
                dispatch_format=formats.DeepSeekFp8 if setup.fp8 else None,
                invalid_expert_id=_EMPTY_ROW,
            ),
            backend=moe_ep.NVLinkOneSidedConfig(
                timeout_sec=int(setup.timeout_s),
                sync_protocol=setup.options["sync_protocol"],
                enable_pdl=setup.options["enable_pdl"],
                # FlashInfer gives one workspace to all ends of the same size.
                extra_payload_bytes_per_token=microbatch * _SPARE_BYTES,
            ),
        )

    def _gathered(self, end: Any, arrived: Any) -> Received:
        """Every row that names any expert counts, so that the checks see a misrouted one."""
        setup, scales = self.setup, arrived.hidden_states_scale
        is_empty = (arrived.topk_ids == _EMPTY_ROW).all(dim=1)
        order = is_empty.to(torch.uint8).argsort(stable=True)
        local = arrived.topk_ids[order] - setup.rank * setup.experts_per_rank
        x = arrived.hidden_states
        return Received(
            x=x.view(torch.int64)[order].view(x.dtype),
            scales=None if scales is None else scales[order],
            topk_idx=local.masked_fill((local < 0) | (local >= setup.experts_per_rank), -1),
            topk_weights=arrived.topk_weights[order],
            counts=(~is_empty).sum(dim=0, keepdim=True),
            handle=(end, order),
        )


def _require_nvlink(setup: Setup) -> None:
    """FlashInfer asks for NVLinks even if all ranks are on one GPU, where no row crosses one."""
    memory = libraries.load("flashinfer.comm.mnnvl").MnnvlMemory
    if setup.num_ranks == 1 or setup.num_hosts == torch.cuda.device_count() == 1:
        memory.supports_mnnvl = staticmethod(lambda: True)
    elif not memory.supports_mnnvl():
        raise CannotStart("FlashInfer's one-sided all-to-all needs a GPU with every NVLink up")

"""`deepep-v2`: `ElasticBuffer`, or from 2.5 `EPBuffer`, which runs over NCCL's device API."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stress.backends.collective.direct import nccl_versions
from stress.backends.deepep_common import install
from stress.backends.deepep_v2.sm_count import agreed_num_sms
from stress.backends.libraries import NCCL_ON_ONE_GPU, default_environment
from stress.backends.protocol import Batch, Exchange, Received, Setup

_CONSTRUCTOR_OPTIONS = (
    "num_bytes",
    "deterministic",
    "allow_hybrid_mode",
    "allow_multiple_reduction",
    "prefer_overlap_with_compute",
    "sl_idx",
    "num_allocated_qps",
)
# All peers are on this GPU: there is no NIC to use and no NVLink speed to size the SM count by.
_ONE_GPU_ENV = {**NCCL_ON_ONE_GPU, "EP_DISABLE_GIN": "1"}
_ONE_GPU_OPTIONS = {"allow_hybrid_mode": False, "num_sms": 16}
# The soft NIC has no rate to size the SM count by.
_SOFT_NIC_OPTIONS = {"num_sms": 16}


class Elastic(Exchange):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = dict(setup.options)
        defaults: Mapping[str, Any] = {}
        if setup.soft_nic:
            defaults = _SOFT_NIC_OPTIONS
        elif setup.share_gpus or setup.num_ranks == 1:
            default_environment(_ONE_GPU_ENV)
            defaults = _ONE_GPU_OPTIONS
        options |= {name: value for name, value in defaults.items() if options[name] is None}
        self._deep_ep, buffer = install.load_v2(options["module"])
        given = install.given(buffer.__init__, options, *_CONSTRUCTOR_OPTIONS)
        self._sizes = install.given(buffer.dispatch, options, "num_sms", "num_qps")
        self._async, self._cpu_sync = options["async_with_compute_stream"], options["do_cpu_sync"]
        gpu_timeout_s = math.ceil(setup.timeout_s)
        # On Gloo DeepEP makes a communicator of its own, which the soft NIC's stand-in then gives.
        group = setup.join("gloo" if setup.soft_nic else "nccl")
        self._buffer = buffer(
            group,
            num_max_tokens_per_rank=setup.max_tokens,
            hidden=setup.hidden,
            num_topk=setup.num_topk,
            use_fp8_dispatch=setup.fp8,
            num_gpu_timeout_secs=gpu_timeout_s,
            # The kernel's message names peers and the host's does not, so the kernel goes first.
            num_cpu_timeout_secs=math.ceil(options["num_cpu_timeout_secs"] or 3 * gpu_timeout_s),
            **given,
        )
        if setup.soft_nic:
            # On Gloo, DeepEP does not wait for its last barrier.
            torch.distributed.barrier(group)
        if options["num_sms"] is None:
            nvlink_gbs = self._deep_ep.utils.envs.get_nvlink_gbs()
            self._sizes["num_sms"] = agreed_num_sms(self._buffer, nvlink_gbs, setup, group)

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        x, indices, weights, handle, event = self._buffer.dispatch(
            batch.x if batch.scales is None else (batch.x, batch.scales),
            install.topk_idx(self._deep_ep, batch.topk_idx),
            batch.topk_weights,
            num_experts=self.setup.num_experts,
            do_cpu_sync=self._cpu_sync,
            **self._arguments(),
        )
        x, scales = x if isinstance(x, tuple) else (x, None)
        received = Received(
            x=x,
            scales=scales,
            topk_idx=indices,
            topk_weights=weights,
            counts=None if self._cpu_sync else handle.psum_num_recv_tokens_per_scaleup_rank[-1:],
            expert_totals=handle.psum_num_recv_tokens_per_expert,
            handle=handle,
        )
        return lambda: self._after(event, received)

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        combined, _, event = self._buffer.combine(rows, received.handle, **self._arguments())
        return lambda: self._after(event, combined)

    def versions(self) -> Mapping[str, str]:
        return {**install.versions(self._deep_ep.__name__), **nccl_versions()}

    def _arguments(self) -> dict[str, Any]:
        return {**self._sizes, "async_with_compute_stream": self._async}

    def _after(self, event: Any, result: Any) -> Any:
        if self._async:
            event.current_stream_wait()
        return result

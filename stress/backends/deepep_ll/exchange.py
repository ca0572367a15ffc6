"""`deepep-ll`: V1's low-latency kernels, with their wait counters and shrink mode."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from stress.backends.deepep_common import install
from stress.backends.libraries import default_environment
from stress.backends.protocol import Batch, Exchange, Received, Setup
from stress.errors import CannotStart

_CONSTRUCTOR_OPTIONS = (
    "allow_nvlink_for_low_latency_mode",
    "allow_mnnvl",
    "use_fabric",
    "enable_shrink",
)


class LowLatency(Exchange):
    layout = "expert"
    casts_to_fp8 = True

    def __init__(self, setup: Setup, connect: bool = True) -> None:
        """Without `connect`, the caller makes `buffer` from `buffer_arguments`."""
        super().__init__(setup)
        if (setup.share_gpus or setup.num_ranks == 1) and not setup.soft_nic:
            # All peers are on this GPU, and the host may have no NIC to initialise.
            default_environment({"NVSHMEM_REMOTE_TRANSPORT": "none"})
        self._deep_ep = install.load_v1()
        buffer, options = self._deep_ep.Buffer, setup.options
        given = install.given(buffer.__init__, options, *_CONSTRUCTOR_OPTIONS)
        hooked = options["return_recv_hook"]
        self._ordering = {
            "return_recv_hook": hooked,
            "async_finish": options["async_finish"] and not hooked,
        }
        self._casting = install.given(buffer.low_latency_dispatch, options, "round_scale")
        if setup.ue8m0:
            if not install.offers(buffer.low_latency_dispatch, "use_ue8m0"):
                raise CannotStart(f"{install.describe()} has no use_ue8m0: use model.dtype: fp8")
            self._casting = {"round_scale": True, "use_ue8m0": True}
        self._waits = {
            phase: torch.zeros(setup.num_ranks, dtype=torch.int64, device=setup.device)
            for phase in ("dispatch", "combine")
            if install.offers(getattr(buffer, f"low_latency_{phase}"), _stats_argument(phase))
        }
        self._mask = None
        if options["enable_shrink"]:
            self._mask = torch.zeros(setup.num_ranks, dtype=torch.int32, device=setup.device)
        needed = buffer.get_low_latency_rdma_size_hint(
            setup.max_tokens, setup.hidden, setup.num_ranks, setup.num_experts
        )
        given_bytes = options["num_rdma_bytes"]
        self.buffer_arguments: dict[str, Any] = {
            "num_rdma_bytes": needed if given_bytes is None else given_bytes,
            "low_latency_mode": True,
            "num_qps_per_rank": options["num_qps_per_rank"] or setup.experts_per_rank,
            **given,
        }
        if connect:
            self.buffer = install.connect(setup, self.buffer_arguments)

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        setup, topk_idx = self.setup, install.topk_idx(self._deep_ep, batch.topk_idx)
        x, counts, handle, event, hook = self.buffer.low_latency_dispatch(
            batch.x,
            topk_idx,
            setup.max_tokens,
            setup.num_experts,
            use_fp8=setup.fp8,
            **self._casting,
            **self._arguments("dispatch"),
        )
        x, scales = x if setup.fp8 else (x, None)
        received = Received(x=x, scales=scales, counts=counts, handle=(handle, topk_idx))
        return lambda: self._after(event, hook, received)

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        handle, topk_idx = received.handle
        combined, event, hook = self.buffer.low_latency_combine(
            rows, topk_idx, batch.topk_weights, handle, **self._arguments("combine")
        )
        return lambda: self._after(event, hook, combined)

    def masked(self) -> torch.Tensor | None:
        if self._mask is not None:
            self.buffer.low_latency_query_mask_buffer(self._mask)
        return self._mask

    def device_counters(self) -> Mapping[str, torch.Tensor]:
        return {f"{phase}_wait_cycles": cycles for phase, cycles in self._waits.items()}

    def versions(self) -> Mapping[str, str]:
        return install.versions()

    def _arguments(self, phase: str) -> dict[str, Any]:
        counted = {_stats_argument(phase): self._waits[phase]} if phase in self._waits else {}
        return {**self._ordering, **counted}

    def _after(self, event: Any, hook: Callable[[], None], result: Any) -> Any:
        if self._ordering["return_recv_hook"]:
            hook()
        elif self._ordering["async_finish"]:
            event.current_stream_wait()
        return result


def _stats_argument(phase: str) -> str:
    return f"{phase}_wait_recv_cost_stats"

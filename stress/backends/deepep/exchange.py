"""`deepep`: V1's normal kernels. Up to 8 ranks use NVLink alone, and more use RDMA too."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from stress.backends.deepep_common import install
from stress.backends.protocol import Batch, Exchange, Received, Setup
from stress.errors import CannotStart

NVLINK_RANKS = 8


class Normal(Exchange):
    def __init__(self, setup: Setup, connect: bool = True) -> None:
        """Without `connect`, the caller makes `buffer` from `buffer_arguments`."""
        super().__init__(setup)
        self._deep_ep = install.load_v1()
        buffer, options = self._deep_ep.Buffer, setup.options
        self._internode = setup.num_ranks > NVLINK_RANKS
        self._async = options["async_finish"]
        self._worst_rows = setup.num_ranks * setup.max_tokens if setup.cuda_graph else 0
        call = buffer.internode_dispatch if self._internode else buffer.dispatch
        if self._worst_rows and not install.offers(call, "num_worst_tokens"):
            raise CannotStart(f"{install.describe()} waits on the host here: leave cuda_graph out")
        if options["num_sms"]:
            buffer.set_num_sms(options["num_sms"])
        self._dispatch_config = self._config("normal_dispatch", buffer.get_dispatch_config)
        self._combine_config = self._config("normal_combine", buffer.get_combine_config)
        given = install.given(buffer.__init__, options, "allow_mnnvl", "use_fabric")
        self.buffer_arguments: dict[str, Any] = {
            "num_nvl_bytes": self._bytes("num_nvl_bytes", "get_nvl_buffer_size_hint"),
            "num_rdma_bytes": self._bytes("num_rdma_bytes", "get_rdma_buffer_size_hint"),
            "num_qps_per_rank": options["num_qps_per_rank"] or self._most_sms(),
            **given,
        }
        if connect:
            self.buffer = install.connect(setup, self.buffer_arguments)

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        topk_idx = install.topk_idx(self._deep_ep, batch.topk_idx)
        per_rank, per_node, per_expert, in_rank, laid_out = self.buffer.get_dispatch_layout(
            topk_idx, self.setup.num_experts, **self._ordering()
        )
        x, indices, weights, expert_counts, handle, event = self.buffer.dispatch(
            batch.x if batch.scales is None else (batch.x, batch.scales),
            topk_idx=topk_idx,
            topk_weights=batch.topk_weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            num_worst_tokens=self._worst_rows,
            config=self._dispatch_config,
            **self._ordering(laid_out),
        )
        x, scales = x if isinstance(x, tuple) else (x, None)
        received = Received(
            x=x,
            scales=scales,
            topk_idx=indices,
            topk_weights=weights,
            counts=self._count(handle) if self._worst_rows else None,
            # With `num_worst_tokens`, DeepEP leaves that list empty.
            expert_totals=torch.tensor(expert_counts).cumsum(0) if expert_counts else None,
            handle=handle,
        )
        return lambda: self._after(event, received)

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        combined, _, event = self.buffer.combine(
            rows, received.handle, config=self._combine_config, **self._ordering()
        )
        return lambda: self._after(event, combined)

    def versions(self) -> Mapping[str, str]:
        return install.versions()

    def _config(self, name: str, recommended: Callable[[int], Any]) -> Any:
        chunks = self.setup.options["deepep_config"][name]
        return self._deep_ep.Config(**chunks) if chunks else recommended(self.setup.num_ranks)

    def _most_sms(self) -> int:
        """Internode dispatch wants SMs / 2 queue pairs, or at least SMs, which is always safe."""
        configs = self.setup.options["deepep_config"].values()
        return int(max([self._deep_ep.Buffer.num_sms, *(c["num_sms"] for c in configs if c)]))

    def _bytes(self, option: str, hint: str) -> int:
        if self.setup.options[option] is not None:
            return int(self.setup.options[option])
        if option == "num_rdma_bytes" and not self._internode:
            return 0
        # Combine is BF16 whatever dispatch is.
        row_bytes, configs = 2 * self.setup.hidden, (self._dispatch_config, self._combine_config)
        return max(int(getattr(c, hint)(row_bytes, self.setup.num_ranks)) for c in configs)

    def _ordering(self, after: Any = None) -> dict[str, Any]:
        """As the engines call it: on DeepEP's own stream, ordered by events."""
        if not self._async:
            return {}
        event = self._deep_ep.Buffer.capture() if after is None else after
        return {"previous_event": event, "async_finish": True, "allocate_on_comm_stream": True}

    def _after(self, event: Any, result: Any) -> Any:
        if self._async:
            event.current_stream_wait()
        return result

    def _count(self, handle: Any) -> torch.Tensor:
        """The last entry of the handle's running sum of rows over senders."""
        count: torch.Tensor = handle[6][-1:] if self._internode else handle[0][-1:, self.setup.rank]
        return count

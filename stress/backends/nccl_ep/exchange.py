"""`nccl-ep`: low latency in the expert-major layout, or high throughput in the flat one."""

import ctypes
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from stress.backends import libraries
from stress.backends.collective.direct import join_group, nccl_versions
from stress.backends.nccl_ep import install
from stress.backends.protocol import Batch, Exchange, Received, Setup

T = TypeVar("T")


class NcclEp(Exchange):
    sorts_topk = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.share_gpus or setup.num_ranks == 1:
            libraries.default_environment(libraries.NCCL_ON_ONE_GPU)
        self._ep = ep = install.load()
        self._low_latency = setup.options["algorithm"] == "low_latency"
        self.layout = "expert" if self._low_latency else "token"
        # Its own cast gives only float32 scales, so packed ones are made before dispatch.
        self.casts_to_fp8 = self._low_latency and not setup.ue8m0
        self._send_only = self._low_latency and setup.options["send_only"]
        self._dispatch_config = ep.DispatchConfig(
            send_only=int(self._send_only), quantization_recipe=self._quantization()
        )
        self._combine_config = ep.CombineConfig(send_only=int(self._send_only))
        # It makes a communicator of its own, and needs the group only to pass that one's id.
        interop = libraries.load("nccl.ep.interop.torch")
        self._communicator = interop.get_nccl_comm_from_group(join_group(setup, "gloo"))
        self._group = ep.Group.create(self._communicator, self._group_config())
        # Making a handle is collective, and no graph may hold that. So each batch has its own.
        self._handles = itertools.cycle([self._new_handle() for _ in range(setup.microbatches)])
        self._mask = _Mask(ep, self._group, setup) if setup.options["enable_mask"] else None

    def dispatch(self, batch: Batch) -> Callable[[], Received]:
        ep, handle, described = self._ep, next(self._handles), self._described
        received = self._room_for(handle)
        # High throughput counts its rows as it exchanges the routing, low latency as they arrive.
        if self._low_latency:
            on_update, on_dispatch = None, ep.LayoutInfo(expert_counters=described(received.counts))
        else:
            on_update = ep.LayoutInfo(recv_total_counter=described(received.counts))
            on_dispatch = ep.LayoutInfo(recv_topk_idx_kind=ep.ExpertIdKind.LOCAL)
        inputs = ep.DispatchInputs(
            tokens=described(batch.x),
            scales=described(batch.scales),
            topk_weights=None if self._low_latency else described(batch.topk_weights),
        )
        outputs = ep.DispatchOutputs(
            tokens=described(received.x),
            scales=described(received.scales),
            topk_idx=described(received.topk_idx),
            topk_weights=described(received.topk_weights),
        )
        handle.update(described(batch.topk_idx), layout_info=on_update, stream=_stream())
        handle.dispatch(
            inputs, outputs, layout_info=on_dispatch, config=self._dispatch_config, stream=_stream()
        )
        return lambda: self._complete(handle, received, inputs, outputs, on_dispatch)

    def combine(
        self, rows: torch.Tensor, batch: Batch, received: Received
    ) -> Callable[[], torch.Tensor]:
        ep, handle, described = self._ep, received.handle, self._described
        combined = rows.new_empty(batch.x.shape)
        inputs = ep.CombineInputs(tokens=described(rows))
        outputs = ep.CombineOutputs(
            tokens=described(combined),
            topk_weights=described(batch.topk_weights) if self._low_latency else None,
        )
        handle.combine(inputs, outputs, config=self._combine_config, stream=_stream())
        return lambda: self._complete(handle, combined, inputs, outputs)

    def masked(self) -> torch.Tensor | None:
        return None if self._mask is None else self._mask.read()

    def versions(self) -> Mapping[str, str]:
        return {**libraries.installed("nccl-extensions", "nccl4py"), **nccl_versions()}

    def _group_config(self) -> Any:
        ep, setup, options = self._ep, self.setup, self.setup.options
        # 0 leaves each to the library.
        sizes = ("max_num_sms", "num_qp_per_rank", "rdma_buffer_size")
        return ep.GroupConfig(
            algorithm=ep.Algorithm[options["algorithm"].upper()],
            num_experts=setup.num_experts,
            max_dispatch_tokens_per_rank=setup.max_tokens,
            max_recv_tokens_per_rank=setup.num_ranks * setup.max_tokens,
            # Combine is BF16 whatever dispatch is.
            max_token_bytes=2 * setup.hidden,
            enable_mask=options["enable_mask"],
            timeout_ns=round((options["timeout"] or 0) * 1e9),
            **{name: options[name] or 0 for name in sizes},
        )

    def _quantization(self) -> Any:
        recipes = self._ep.DispatchQuantizationRecipe
        if not self.setup.fp8:
            return recipes.NONE
        return recipes.DS_FP8E3M4 if self.casts_to_fp8 else recipes.FWD

    def _new_handle(self) -> Any:
        ep, setup = self._ep, self.setup
        layout = ep.Layout.EXPERT_MAJOR if self._low_latency else ep.Layout.FLAT
        one_token = torch.arange(setup.num_topk, device=setup.device)[None]
        return self._group.create_handle(layout, ep.Tensor(one_token), stream=_stream())

    def _room_for(self, handle: Any) -> Received:
        """The caller allocates what dispatch fills, for the worst case."""
        setup, is_flat = self.setup, not self._low_latency
        rows = setup.num_ranks * setup.max_tokens
        lead = (rows,) if is_flat else (setup.experts_per_rank, rows)

        def empty(width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty(*lead, width, dtype=dtype, device=setup.device)

        return Received(
            x=empty(setup.hidden, torch.float8_e4m3fn if setup.fp8 else torch.bfloat16),
            scales=empty(setup.scale_words, setup.scale_dtype) if setup.fp8 else None,
            topk_idx=empty(setup.num_topk, torch.int64) if is_flat else None,
            topk_weights=empty(setup.num_topk, torch.float32) if is_flat else None,
            counts=torch.empty(1 if is_flat else lead[0], dtype=torch.int32, device=setup.device),
            handle=handle,
        )

    def _described(self, tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return None
        if tensor.dtype == torch.int32 and tensor.dim() > 1:
            # Packed UE8M0 scales, which the library takes only as bytes.
            tensor = tensor.view(torch.uint8)
        return self._ep.Tensor(tensor)

    def _complete(self, handle: Any, result: T, *descriptors: Any) -> T:
        """The library reads the call's `descriptors` again, so they must live until now."""
        if self._send_only:
            handle.complete(stream=_stream())
        return result


class _Mask:
    """The peers that the library has dropped. Only its C interface tells them."""

    def __init__(self, ep: Any, group: Any, setup: Setup) -> None:
        self._query = ctypes.CDLL(str(ep.get_lib_path())).ncclEpMaskQuery
        self._query.argtypes = [ctypes.c_void_p] * 3
        self._group = group
        self._active = torch.ones(setup.num_ranks, dtype=torch.int32, device=setup.device)

    def read(self) -> torch.Tensor:
        if code := self._query(self._group.ptr, self._active.data_ptr(), _stream()):
            raise RuntimeError(f"ncclEpMaskQuery returned {code}")
        return 1 - self._active


def _stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)

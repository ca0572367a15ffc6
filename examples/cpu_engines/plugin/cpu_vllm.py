"""Lets vLLM's CUDA wheel serve a small MoE model on a CPU, with data and expert parallelism.

The signatures follow the release that `packages/vllm.txt` pins.
"""

import os
import signal
import socket
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from cpu_experts import run_experts
from torch import Tensor


def register() -> None:
    """vLLM calls this in each process that it does not fork."""
    supply_kernels()
    supply_collectives()
    import_model()
    wait_without_spinning()
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork":
        allow_fork()


def supply_kernels() -> None:
    """Only vLLM's CPU build has these compiled, and that build is not on PyPI."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.block_table import BlockTable

    kernels = torch.ops._C
    kernels.init_cpu_memory_env = lambda *_: None
    kernels.get_scheduler_metadata = lambda *_: torch.empty(0)
    kernels.prepack_moe_weight = lambda weight, packed, _isa: packed.copy_(weight)
    kernels.cpu_attn_reshape_and_cache = write_kv_cache
    kernels.cpu_attention_with_kv_cache = paged_attention
    kernels.greedy_argmax = lambda logits: logits.argmax(dim=-1)
    kernels.fused_gumbel_argmax = sample
    BlockTable.compute_slot_mapping = compute_slot_mapping
    CPUUnquantizedExperts.apply = apply_experts
    # Each worker would search all modules for Triton kernels, to put in more that it lacks.
    CpuPlatform.register_triton_kernel_overrides = staticmethod(lambda: None)


def supply_collectives() -> None:
    """Dispatch and combine are made of these two, which no build of vLLM has on a CPU."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv


def import_model() -> None:
    """vLLM would inspect a model that it knows only by name in a new Python process."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)


def wait_without_spinning() -> None:
    """A process spins for a second after each message, on a core that another rank needs."""
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = lambda: time.sleep(0.001)


def allow_fork() -> None:
    """Saves each rank the import of vLLM. The CPU platform insists on spawn, to bind threads."""
    from vllm.entrypoints.launchers import launcher
    from vllm.platforms.cpu import CpuPlatform

    update_config = CpuPlatform.check_and_update_config
    create_socket = launcher.create_server_socket

    def update_config_and_keep_fork(config: Any) -> None:
        update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    def create_private_socket(*args: Any, **kwargs: Any) -> socket.socket:
        listener = create_socket(*args, **kwargs)
        os.register_at_fork(after_in_child=listener.close)
        return listener

    CpuPlatform.check_and_update_config = staticmethod(update_config_and_keep_fork)
    # A forked rank must fail as a spawned one does. So it may not hold the API server's port
    # open, nor pass its own signals to that server's event loop.
    launcher.create_server_socket = create_private_socket
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def compute_slot_mapping(table: Any, requests: int, starts: Tensor, positions: Tensor) -> None:
    """Finds the place in the KV cache of each new token."""
    request = torch.repeat_interleave(starts[: requests + 1].diff().long())
    position = positions[: len(request)]
    block = table.block_table.gpu[request, position // table.block_size]
    table.slot_mapping.gpu[: len(request)] = block * table.block_size + position % table.block_size
    table.slot_mapping.gpu[len(request) :] = -1


def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any
) -> None:
    """A cache is [block, head, token in the block, channel]. Padding has a negative slot."""
    (token,) = (slots >= 0).nonzero(as_tuple=True)
    block_size = key_cache.shape[2]
    block, offset = slots[token] // block_size, slots[token] % block_size
    key_cache[block, :, offset] = key[token]
    value_cache[block, :, offset] = value[token]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    _causal: bool,
    _alibi_slopes: Tensor | None,
    _sliding_window: int,
    block_table: Tensor,
    *_: Any,
) -> None:
    """Full causal attention of each request's new tokens to its cached ones."""
    block_size = key_cache.shape[2]
    bounds = starts.tolist()
    for request, length in enumerate(lengths.tolist()):
        start, end = bounds[request : request + 2]
        if start == end or length == 0:
            continue
        blocks = block_table[request, : (length + block_size - 1) // block_size].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        queries = query[start:end].transpose(0, 1)[None]
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = F.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


def sample(logits: Tensor, seeds: Tensor) -> Tensor:
    """Draws one token from each row of logits, with that row's seed."""
    tokens = [
        torch.multinomial(row, 1, generator=torch.Generator().manual_seed(seed))
        for row, seed in zip(logits.softmax(dim=-1), seeds.tolist(), strict=True)
    ]
    return torch.cat(tokens)


def apply_experts(
    _self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    **_: Any,
) -> None:
    """`expert_map` turns a global expert id into this rank's, or into -1."""
    if expert_map is not None:
        topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids.long()])
    output.copy_(run_experts(hidden_states, w1, w2, topk_weights, topk_ids))


def all_gatherv(
    self: Any, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
) -> Tensor | list[Tensor]:
    """Joins the rows of all ranks, where rank r has `sizes[r]`. Gloo gathers only equal shapes."""
    if isinstance(input_, list):
        return [all_gatherv(self, rows, dim, sizes) for rows in input_]
    assert dim == 0
    sizes = sizes or [len(input_)] * self.world_size
    padded = input_.new_zeros(max(sizes), *input_.shape[1:])
    padded[: len(input_)] = input_
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=self.device_group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


def reduce_scatterv(self: Any, input_: Tensor, dim: int, sizes: list[int] | None = None) -> Tensor:
    """Sums the rows over all ranks, and returns the `sizes[r]` that belong to this rank r."""
    assert dim == 0
    total = input_.clone()
    dist.all_reduce(total, group=self.device_group)
    return total.split(sizes or len(total) // self.world_size)[self.rank_in_group]

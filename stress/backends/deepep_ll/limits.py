"""The limits of V1's low-latency kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stress.backends import shape_limits
from stress.backends.deepep_common import limits as common
from stress.backends.deepep_common.limits import NVLINK_RANKS
from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

HIDDEN_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
# 14 warp groups on each of an H100's 132 SMs.
_MAX_EXPERTS = 14 * 132
_DEFAULT_QP_DEPTH = 1024


def violations(scenario: Scenario) -> Iterator[Violation]:
    ranks, capacity, options = scenario.topology.ranks, scenario.capacity, scenario.options
    if ranks > NVLINK_RANKS and ranks % NVLINK_RANKS:
        message = f"{ranks} ranks are neither fewer than 8 nor a multiple of 8"
        yield Violation("rank_count", "topology", message, f"use {ranks + -ranks % NVLINK_RANKS}")
    if scenario.model.hidden not in HIDDEN_SIZES:
        message = f"the low-latency kernels are not built for {scenario.model.hidden}"
        sizes = ", ".join(map(str, HIDDEN_SIZES))
        yield Violation("hidden", "model.hidden", message, f"use one of {sizes}")
    yield from shape_limits.experts_divide(scenario)
    yield from shape_limits.experts_at_most(scenario.model.physical_experts, _MAX_EXPERTS, "in all")
    yield from shape_limits.topk_at_most(scenario, 11)
    yield from shape_limits.tokens_fit(scenario)
    if ranks * capacity % 4:
        yield Violation(
            "capacity_alignment",
            "workload.max_tokens_per_rank",
            f"{ranks} ranks x {capacity} tokens must be a multiple of 4",
            f"use {capacity + -capacity % 4}",
        )
    queue_pairs = options.num_qps_per_rank or scenario.experts_per_rank
    if queue_pairs < scenario.experts_per_rank:
        message = f"each of a rank's {scenario.experts_per_rank} experts needs a queue pair"
        yield Violation("num_qps", "backend_options.num_qps_per_rank", message, "leave it out")
    yield from _queue_depth(scenario)
    yield from common.v1_buffer(
        "num_rdma_bytes", options.num_rdma_bytes, buffer_bytes(scenario), None
    )
    yield from common.v1_overwrites(scenario, queue_pairs)


def buffer_bytes(scenario: Scenario) -> int:
    """Two send and two receive areas, each with a slot for every expert and token."""
    hidden, experts = scenario.model.hidden, scenario.model.physical_experts
    flags = 4 * experts + -4 * experts % 128
    return 4 * experts * scenario.capacity * (2 * hidden + hidden // 32) + 2 * flags


def _queue_depth(scenario: Scenario) -> Iterator[Violation]:
    given, needed = scenario.env.get("NVSHMEM_QP_DEPTH", ""), 2 * (scenario.capacity + 1)
    depth = int(given[:18]) if given.isdecimal() else _DEFAULT_QP_DEPTH
    if depth < needed:
        yield Violation(
            "qp_depth",
            "env.NVSHMEM_QP_DEPTH",
            f"a depth of {depth} holds {depth // 2 - 1} tokens, not {scenario.capacity}",
            f"set it to {1 << (needed - 1).bit_length()}",
        )

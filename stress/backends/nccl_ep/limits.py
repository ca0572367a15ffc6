"""The limits of NCCL EP 0.1.0 on a GPU with 132 SMs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stress.backends import shape_limits
from stress.backends.spec import domain_ranks
from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

_SMS, _MAX_WARP_GROUPS, _WARPS = 132, 14, 32
# A warp of low-latency combine sums this many elements of a row.
_ELEMENTS_PER_WARP = 512
_MAX_RANKS, _MAX_HIGH_THROUGHPUT_TOKENS = 64, 8192
_ALIGNMENT_BYTES = 16


def violations(scenario: Scenario) -> Iterator[Violation]:
    if (ranks := scenario.topology.ranks) > _MAX_RANKS:
        message = f"{ranks} ranks are more than the {_MAX_RANKS} that NCCL EP supports"
        yield Violation("rank_count", "topology", message, "use fewer ranks")
    yield from shape_limits.experts_divide(scenario)
    yield from shape_limits.tokens_fit(scenario)
    if (scale_bytes := scenario.model.scale_bytes) % _ALIGNMENT_BYTES:
        multiple = scenario.model.hidden // scale_bytes * _ALIGNMENT_BYTES
        yield Violation(
            "scale_alignment",
            "model.hidden",
            f"a row's {scale_bytes} bytes of scales are not a multiple of {_ALIGNMENT_BYTES}",
            f"use a multiple of {multiple}, or another model.dtype",
        )
    yield from (_low_latency if scenario.options.is_low_latency else _high_throughput)(scenario)


def buffer_bytes(scenario: Scenario) -> int:
    """Without the rows' headers."""
    model = scenario.model
    if scenario.options.is_low_latency:
        slots = 2 * (model.physical_experts + model.num_topk)
    else:
        slots = 3 * scenario.topology.ranks
    return slots * scenario.capacity * 2 * model.hidden


def environment_timeout_s(scenario: Scenario) -> float | None:
    given = scenario.env.get("NCCL_EP_TIMEOUT_MS", "")
    return int(given[:18]) / 1000 if given.isdecimal() else None


def _low_latency(scenario: Scenario) -> Iterator[Violation]:
    model, options = scenario.model, scenario.options
    sms = options.max_num_sms or _SMS
    yield from shape_limits.experts_at_most(
        model.physical_experts, _MAX_WARP_GROUPS * sms, f"on {sms} SMs"
    )
    # An SM has an equal group of warps for each of its experts, and keeps one warp for control.
    groups = min(_MAX_WARP_GROUPS, math.ceil(model.physical_experts / sms))
    workers = _WARPS // groups * groups - 1
    yield from shape_limits.topk_at_most(scenario, workers)
    yield from shape_limits.hidden_multiple_of(scenario, _ELEMENTS_PER_WARP)
    if model.hidden > (widest := workers * _ELEMENTS_PER_WARP):
        message = f"combine has warps for at most {widest} elements"
        yield Violation("hidden", "model.hidden", message, f"use {widest} or less")
    if options.rdma_buffer_size is not None and options.rdma_buffer_size < buffer_bytes(scenario):
        message = f"these shapes need more than {buffer_bytes(scenario):,} bytes"
        field = "backend_options.rdma_buffer_size"
        yield Violation("buffer_too_small", field, message, "leave it out")
    if options.timeout and environment_timeout_s(scenario):
        message = "NCCL EP overwrites it with env.NCCL_EP_TIMEOUT_MS"
        yield Violation("overwritten_setting", "backend_options.timeout", message, "leave one out")


def _high_throughput(scenario: Scenario) -> Iterator[Violation]:
    ranks, capacity = domain_ranks(scenario), scenario.capacity
    yield from shape_limits.topk_at_most(scenario, 32)
    if (experts := ranks * scenario.experts_per_rank) % 4:
        message = f"the {experts} experts of an NVLink domain must be a multiple of 4"
        yield Violation("num_experts", "model.num_experts", message, "add redundant_experts")
    field = "workload.max_tokens_per_rank"
    if capacity > _MAX_HIGH_THROUGHPUT_TOKENS:
        message = f"the kernels support {_MAX_HIGH_THROUGHPUT_TOKENS} tokens, not {capacity}"
        yield Violation("capacity_supported", field, message, "use fewer")
    if ranks * capacity % 4:
        message = f"an NVLink domain's {ranks} ranks x {capacity} tokens must be a multiple of 4"
        yield Violation("capacity_alignment", field, message, f"use {capacity + -capacity % 4}")

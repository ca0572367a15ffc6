"""The spec of `deepep-ll`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from stress.backends.deepep_common.v1_spec import V1Options, V1Spec
from stress.backends.deepep_ll import limits
from stress.backends.spec import engine_capacity
from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

_FP8_HEADER_BYTES = 16


class LowLatencyOptions(V1Options):
    allow_nvlink_for_low_latency_mode: bool | None = None
    return_recv_hook: bool = True
    # DeepEP takes a hook or an event, not both, so this counts only without the hook.
    async_finish: bool = True
    round_scale: bool = False
    enable_shrink: bool = False


class LowLatencyBufferSpec(V1Spec):
    """What follows from a low-latency buffer, which `deepep-auto` has too."""

    def buffer_bytes(self, scenario: Scenario) -> int:
        return limits.buffer_bytes(scenario)

    def padded_rows(self, scenario: Scenario) -> int:
        return scenario.experts_per_rank * scenario.topology.ranks * scenario.capacity

    def rdma_peers(self, scenario: Scenario, rank: int) -> list[int]:
        if scenario.options.allow_nvlink_for_low_latency_mode is False:
            return [peer for peer in range(scenario.topology.ranks) if peer != rank]
        return super().rdma_peers(scenario, rank)


class LowLatencySpec(LowLatencyBufferSpec):
    summary = "DeepEP V1 low-latency kernels"
    exchange = "stress.backends.deepep_ll.exchange:LowLatency"
    options = LowLatencyOptions
    has_fixed_shapes = True

    def limits(self, scenario: Scenario) -> Iterable[Violation]:
        return limits.violations(scenario)

    def default_capacity(self, scenario: Scenario) -> int | None:
        return engine_capacity(scenario)

    def enforces_capacity(self, prefill: bool) -> bool:
        return True

    def row_header_bytes(self, scenario: Scenario) -> int:
        return _FP8_HEADER_BYTES if scenario.model.is_fp8 else 0


SPEC = LowLatencySpec

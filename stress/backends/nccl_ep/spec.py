"""The spec of `nccl-ep`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from stress.backends.nccl_ep import limits
from stress.backends.nccl_ep.options import NcclEpOptions
from stress.backends.spec import BackendSpec, engine_capacity, rail_peers
from stress.backends.violation import Violation
from stress.fields.problems import FieldError

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

_DEFAULT_TIMEOUT_S = 100.0
_LOW_LATENCY_OPTIONS = ("rdma_buffer_size", "timeout", "enable_mask")


class NcclEpSpec(BackendSpec):
    summary = "NCCL EP low-latency or high-throughput kernels"
    exchange = "stress.backends.nccl_ep.exchange:NcclEp"
    options = NcclEpOptions
    needs_gpu = True
    has_fixed_shapes = True
    takes_ue8m0_scales = True
    uses_rdma = True

    def check_against(self, scenario: Scenario) -> None:
        for name in () if scenario.options.is_low_latency else _LOW_LATENCY_OPTIONS:
            if getattr(scenario.options, name):
                raise FieldError(("backend_options", name), "is for algorithm: low_latency alone")

    def limits(self, scenario: Scenario) -> Iterable[Violation]:
        return limits.violations(scenario)

    def timeout_s(self, scenario: Scenario) -> float | None:
        """The high-throughput kernels wait for ever."""
        options: NcclEpOptions = scenario.options
        if not options.is_low_latency:
            return None
        return limits.environment_timeout_s(scenario) or options.timeout or _DEFAULT_TIMEOUT_S

    def survives_peer_loss(self, scenario: Scenario) -> bool:
        return bool(scenario.options.enable_mask)

    def default_capacity(self, scenario: Scenario) -> int | None:
        return engine_capacity(scenario)

    def enforces_capacity(self, prefill: bool) -> bool:
        return True

    def buffer_bytes(self, scenario: Scenario) -> int:
        return limits.buffer_bytes(scenario)

    def padded_rows(self, scenario: Scenario) -> int:
        copies = scenario.experts_per_rank if scenario.options.is_low_latency else 1
        return copies * scenario.topology.ranks * scenario.capacity

    def rdma_peers(self, scenario: Scenario, rank: int) -> list[int]:
        if scenario.options.is_low_latency:
            return super().rdma_peers(scenario, rank)
        return rail_peers(scenario, rank)


SPEC = NcclEpSpec

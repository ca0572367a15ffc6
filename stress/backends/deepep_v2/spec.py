"""The spec of `deepep-v2`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from stress.backends.deepep_v2 import limits
from stress.backends.deepep_v2.options import ElasticOptions
from stress.backends.spec import BackendSpec, engine_capacity, rail_peers
from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

_MARGIN_S = 5.0


class ElasticSpec(BackendSpec):
    summary = "DeepEP V2 ElasticBuffer, or EPBuffer from 2.5"
    exchange = "stress.backends.deepep_v2.exchange:Elastic"
    options = ElasticOptions
    needs_gpu = True
    uses_rdma = True
    takes_ue8m0_scales = True
    soft_nic_library = "nccl"

    def limits(self, scenario: Scenario) -> Iterable[Violation]:
        return limits.violations(scenario)

    def timeout_s(self, scenario: Scenario) -> float:
        """It is compiled in, and so holds in warm-up, where one rank may wait for another's JIT."""
        given: float | None = scenario.options.num_gpu_timeout_secs
        deadlines = scenario.deadlines
        return math.ceil(given or max(deadlines.step_s, deadlines.warmup) + _MARGIN_S)

    def default_capacity(self, scenario: Scenario) -> int | None:
        return engine_capacity(scenario)

    def enforces_capacity(self, prefill: bool) -> bool:
        return True

    def buffer_bytes(self, scenario: Scenario) -> int:
        return scenario.topology.ranks * scenario.capacity * scenario.row_bytes[0]

    def padded_rows(self, scenario: Scenario) -> int | None:
        return None if scenario.options.do_cpu_sync else scenario.topology.ranks * scenario.capacity

    def row_header_bytes(self, scenario: Scenario) -> int:
        """An int64 index and an FP32 weight for each chosen expert."""
        return 12 * scenario.model.num_topk

    def rdma_peers(self, scenario: Scenario, rank: int) -> list[int]:
        if scenario.options.allow_hybrid_mode is False:
            return super().rdma_peers(scenario, rank)
        return rail_peers(scenario, rank)


SPEC = ElasticSpec

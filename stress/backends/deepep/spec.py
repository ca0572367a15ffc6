"""The spec of `deepep`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from stress.backends.deepep import limits
from stress.backends.deepep.options import NormalOptions
from stress.backends.deepep_common.limits import NVLINK_RANKS
from stress.backends.deepep_common.v1_spec import V1Spec
from stress.backends.spec import rail_peers
from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class NormalSpec(V1Spec):
    summary = "DeepEP V1 normal kernels"
    exchange = "stress.backends.deepep.exchange:Normal"
    options = NormalOptions
    file_options = ("deepep_config",)
    has_token_capacity = False
    forwarding_group_ranks = NVLINK_RANKS

    def check_against(self, scenario: Scenario) -> None:
        limits.check_soft_nodes(scenario)

    def limits(self, scenario: Scenario) -> Iterable[Violation]:
        return limits.violations(scenario)

    def buffer_bytes(self, scenario: Scenario) -> int:
        return sum(limits.buffer_bytes(scenario))

    def padded_rows(self, scenario: Scenario) -> int | None:
        return scenario.topology.ranks * scenario.capacity if scenario.workload.cuda_graph else None

    def rdma_peers(self, scenario: Scenario, rank: int) -> list[int]:
        return rail_peers(scenario, rank)


SPEC = NormalSpec

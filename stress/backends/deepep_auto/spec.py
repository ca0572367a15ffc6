"""The spec of `deepep-auto`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stress.backends.deepep import limits as normal
from stress.backends.deepep.options import NormalOptions
from stress.backends.deepep_ll import limits as low_latency
from stress.backends.deepep_ll.spec import LowLatencyBufferSpec
from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class AutoOptions(NormalOptions):
    allow_nvlink_for_low_latency_mode: bool | None = None
    return_recv_hook: bool = True
    round_scale: bool = False


class AutoSpec(LowLatencyBufferSpec):
    summary = "DeepEP V1 normal kernels when any rank prefills, else low-latency"
    exchange = "stress.backends.deepep_auto.exchange:Auto"
    options = AutoOptions
    file_options = ("deepep_config",)

    def check_against(self, scenario: Scenario) -> None:
        normal.check_soft_nodes(scenario)

    def limits(self, scenario: Scenario) -> Iterator[Violation]:
        """The limits of both modes. They share one buffer, the larger of the two."""
        for violation in normal.violations(scenario):
            # Only the low-latency kernels are captured in graphs.
            if violation.limit not in ("buffer_unused", "graph_padding"):
                yield violation
        for violation in low_latency.violations(scenario):
            # With no requests, a batch over the capacity goes to the normal kernels.
            if violation.limit != "capacity":
                yield violation

    def default_capacity(self, scenario: Scenario) -> int | None:
        has_requests = scenario.workload.requests is not None
        return scenario.scheduler.low_latency_capacity if has_requests else None

    def enforces_capacity(self, prefill: bool) -> bool:
        return not prefill


SPEC = AutoSpec

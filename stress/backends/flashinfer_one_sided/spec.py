"""The spec of `flashinfer-one-sided`, with its options and the limits of FlashInfer 0.7.8."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from stress.backends import shape_limits
from stress.backends.spec import BackendSpec, domain_ranks, engine_capacity
from stress.backends.violation import Violation
from stress.fields.units import AnyCase, Seconds, Section

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

_MAX_RANKS = 256
_TOPK = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)


class OneSidedOptions(Section):
    # The default and the most are FlashInfer's.
    timeout_sec: Annotated[Seconds, Field(le=24 * 3600)] = 300
    sync_protocol: Annotated[Literal["auto", "fence", "sentinel"], AnyCase] = "auto"
    enable_pdl: bool | None = None


class OneSidedSpec(BackendSpec):
    summary = "FlashInfer's one-sided all-to-all, within one NVLink domain"
    exchange = "stress.backends.flashinfer_one_sided.exchange:OneSided"
    options = OneSidedOptions
    packages = ("flashinfer",)
    needs_gpu = True
    takes_ue8m0_scales = True
    uses_rdma = True
    needs_one_nvlink_domain = True

    def limits(self, scenario: Scenario) -> Iterator[Violation]:
        ranks, num_topk = scenario.topology.ranks, scenario.model.num_topk
        if ranks > _MAX_RANKS:
            message = f"{ranks} ranks are more than the kernels' {_MAX_RANKS}"
            yield Violation("rank_count", "topology", message, "use fewer ranks")
        if domain_ranks(scenario) < ranks:
            yield Violation(
                "nvlink_domain",
                "topology.nvlink_domain",
                f"it sends only over NVLink, which joins {domain_ranks(scenario)} of {ranks} ranks",
                f"set it to {ranks} if the nodes share an NVLink domain, or use one node",
            )
        if num_topk not in _TOPK:
            message = f"the kernels are not built for a top-k of {num_topk}"
            fix = f"use one of {', '.join(map(str, _TOPK))}"
            yield Violation("num_topk", "model.num_topk", message, fix)
        yield from shape_limits.experts_divide(scenario)
        yield from shape_limits.tokens_fit(scenario)

    def timeout_s(self, scenario: Scenario) -> float:
        options: OneSidedOptions = scenario.options
        return math.ceil(options.timeout_sec)

    def default_capacity(self, scenario: Scenario) -> int | None:
        return engine_capacity(scenario)

    def enforces_capacity(self, prefill: bool) -> bool:
        return True

    def buffer_bytes(self, scenario: Scenario) -> int:
        rows = scenario.workload.microbatches * self.padded_rows(scenario)
        return rows * sum(scenario.row_bytes)

    def padded_rows(self, scenario: Scenario) -> int:
        return scenario.topology.ranks * scenario.capacity

    def row_header_bytes(self, scenario: Scenario) -> int:
        """An int32 index and an FP32 weight for each chosen expert."""
        return 8 * scenario.model.num_topk

    def rdma_peers(self, scenario: Scenario, rank: int) -> list[int]:
        return []


SPEC = OneSidedSpec

"""Limits on shapes that most libraries have, each with its own figures."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


def experts_divide(scenario: Scenario) -> Iterator[Violation]:
    experts, ranks = scenario.model.physical_experts, scenario.topology.ranks
    if experts % ranks:
        spare = scenario.model.redundant_experts + -experts % ranks
        yield Violation(
            "experts_per_rank",
            "model.num_experts",
            f"{experts} experts do not divide among {ranks} ranks",
            f"set model.redundant_experts to {spare}",
        )


def topk_at_most(scenario: Scenario, limit: int) -> Iterator[Violation]:
    if scenario.model.num_topk > limit:
        message = f"{scenario.backend} takes a top-k of at most {limit}"
        yield Violation("num_topk", "model.num_topk", message, f"use {limit} or fewer")


def experts_at_most(count: int, limit: int, where: str) -> Iterator[Violation]:
    if count > limit:
        message = f"{count} experts {where} are more than the kernels' {limit}"
        yield Violation("num_experts", "model.num_experts", message, "use fewer experts")


def hidden_multiple_of(scenario: Scenario, multiple: int) -> Iterator[Violation]:
    hidden = scenario.model.hidden
    if hidden % multiple:
        message = f"these kernels need a multiple of {multiple}"
        yield Violation("hidden", "model.hidden", message, f"use {hidden + -hidden % multiple}")


def tokens_fit(scenario: Scenario) -> Iterator[Violation]:
    for index, fault in enumerate(scenario.faults):
        if fault.excess_tokens:
            tokens = scenario.capacity + fault.excess_tokens
            message = f"{tokens} tokens do not fit a buffer made for {scenario.capacity}"
            yield Violation("capacity", f"faults[{index}]", message, "none, if that is the test")
    # With requests, the walk over the plan says whether they fit.
    if scenario.workload.requests is None and max(scenario.tokens) > scenario.capacity:
        yield Violation(
            "capacity",
            "workload.tokens_per_rank",
            f"{max(scenario.tokens)} tokens do not fit a buffer made for {scenario.capacity}",
            "raise workload.max_tokens_per_rank",
        )

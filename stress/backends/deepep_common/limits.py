"""The limits that DeepEP's back ends share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

INT32_MAX = 2**31 - 1
NVLINK_RANKS = 8
_ALIGNMENT_BYTES = 128
_MAX_BUFFER_BYTES = 16 * INT32_MAX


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


def v1_buffer(
    option: str, given: int | None, needed: int, limit: int | None
) -> Iterator[Violation]:
    """`limit` is for a buffer that the kernels index in bytes, and None otherwise."""
    field, size = f"backend_options.{option}", needed if given is None else given
    if size % _ALIGNMENT_BYTES and given is not None:
        message = f"must be a multiple of {_ALIGNMENT_BYTES}"
        yield Violation(
            "buffer_alignment", field, message, f"use {size + -size % _ALIGNMENT_BYTES}"
        )
    if size < needed:
        message = f"{size:,} bytes are fewer than the {needed:,} that these shapes need"
        yield Violation("buffer_too_small", field, message, "leave it out")
    if size > (limit or _MAX_BUFFER_BYTES):
        yield Violation(
            "buffer_int32",
            field,
            f"{size:,} bytes are more than int32 offsets reach ({limit or _MAX_BUFFER_BYTES:,})",
            "use fewer SMs, smaller chunks or a smaller workload.max_tokens_per_rank"
            if given is None
            else "make it smaller",
        )


def v1_overwrites(scenario: Scenario, queue_pairs: int) -> Iterator[Violation]:
    """V1 sets these just before it starts NVSHMEM, whatever they were."""
    options = scenario.options
    no_nvlink = getattr(options, "allow_nvlink_for_low_latency_mode", None) is False
    forced = {
        "IB_ENABLE_IBGDA": ("1", None),
        "IBGDA_NUM_RC_PER_PE": (str(queue_pairs), "num_qps_per_rank"),
        "DISABLE_P2P": (str(int(no_nvlink)), "allow_nvlink_for_low_latency_mode"),
        "MAX_TEAMS": ("7", None),
        "DISABLE_NVLS": ("1", None),
        "CUMEM_GRANULARITY": (str(2**29), None),
    }
    if not options.allow_mnnvl:
        forced["DISABLE_MNNVL"] = ("1", "allow_mnnvl")
    for name, (value, option) in forced.items():
        if scenario.env.get(f"NVSHMEM_{name}", value) != value:
            settable = option in type(options).model_fields
            yield Violation(
                "overwritten_setting",
                f"env.NVSHMEM_{name}",
                f"DeepEP overwrites it with {value}",
                f"use backend_options.{option}" if settable else "leave it out",
            )

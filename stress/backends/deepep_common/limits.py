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

"""What a failed assertion of an exchange library means, by the names in its condition."""

import re
from typing import NamedTuple

from stress.triage.diagnose.findings import Cause


class Condition(NamedTuple):
    pattern: str
    meaning: str
    cause: Cause


_OUTGROWN = Cause(
    "One batch outgrew the buffer: a prefill or speculative tokens on a decode path.",
    "Lower the batch limit below the buffer's capacity, or raise the capacity.",
)
_SIZE = Cause(
    "The buffer was sized for another shape, or is over this version's limit.",
    "Run `epstress check` on the scenario, and compare its sizes with those that the job passes.",
)
_RANKS = Cause(
    "The job has a number of ranks that these kernels do not support.",
    "Start it on 1, 2 or 4 nodes of 8 GPUs, and see if the failure stops.",
)
# The first row that fits wins.
_CONDITIONS = (
    Condition(
        "qp_depth",
        "NVSHMEM_QP_DEPTH must be at least twice the token capacity plus 2.",
        Cause(
            "The token capacity was raised, and the depth of the queue pairs was not.",
            "Raise NVSHMEM_QP_DEPTH, or lower the capacity.",
        ),
    ),
    Condition(
        r"num_max_dispatch_tokens_per_rank\)? % 4",
        "The token capacity times the number of ranks must be a multiple of 4.",
        Cause("The token capacity is not aligned.", "Round it up to a multiple of 4."),
    ),
    Condition(
        "num_max_dispatch_tokens_per_rank",
        "A batch is larger than the low-latency buffer's capacity.",
        _OUTGROWN,
    ),
    Condition(
        "num_max_tokens_per_rank", "A batch is larger than the buffer's capacity.", _OUTGROWN
    ),
    Condition(
        "num_rdma_bytes",
        "The RDMA buffer's size is out of range for this shape or this version.",
        _SIZE,
    ),
    Condition(
        "num_nvl_bytes",
        "The NVLink buffer's size is out of range for this shape or this version.",
        _SIZE,
    ),
    Condition(
        "num_rc_per_pe",
        "There are too few queue pairs for the SMs or the local experts.",
        Cause(
            "The buffer was made with too few queue pairs, or IBGDA did not start.",
            "Raise `num_qps_per_rank`, and look for IBGDA's errors with NVSHMEM_DEBUG=INFO.",
        ),
    ),
    Condition(
        "chunked",
        "The chunk sizes of `Config` do not fit each other or this number of nodes.",
        Cause(
            "The `Config` was tuned for another number of ranks.",
            "Use DeepEP's default `Config`, and see if the failure stops.",
        ),
    ),
    Condition(
        "unsupported hidden",
        "The low-latency kernels are compiled for a few hidden sizes only.",
        Cause(
            "This build lacks the model's hidden size.",
            "Use the normal kernels, or a build that has this size.",
        ),
    ),
    Condition(
        r"experts(?:\(\))? % \w{0,20}ranks",
        "The experts must divide evenly among the ranks.",
        Cause(
            "The number of ranks does not divide the number of experts, redundant ones included.",
            "Change the number of ranks or of redundant experts.",
        ),
    ),
    Condition(
        r"num_ranks > num_max_nvl_peers",
        "DeepEP V1 takes every 8 ranks for one node, so its normal kernels use RDMA only with "
        "more than 8 ranks.",
        Cause(
            "The job has too few ranks for the kernels that cross nodes.",
            "Start it on 8 GPUs in each of two nodes or more, or use the low-latency kernels.",
        ),
    ),
    Condition(
        r"num_ranks % num_max_nvl_peers",
        "DeepEP V1 needs fewer than 8 ranks, or a multiple of 8.",
        _RANKS,
    ),
    Condition(
        r"unsupported [\w ]{0,20}ranks|ranks <=? ?\(?(?:num_max_\w{1,10}_peers|\d)",
        "The kernels are compiled for a few numbers of ranks only.",
        _RANKS,
    ),
)


def failed_condition(message: str) -> Condition | None:
    condition = re.split(r"\.\w{1,3}:\d+", message.lower())[-1]
    return next((row for row in _CONDITIONS if re.search(row.pattern, condition)), None)

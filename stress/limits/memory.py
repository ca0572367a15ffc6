"""A lower bound on the GPU memory that a scenario needs."""

from collections.abc import Iterator

from stress.limits import deepep_low_latency, deepep_normal
from stress.limits.violation import Violation
from stress.scenario.schema import Scenario

_CONTEXT_BYTES = 2**29


def violations(scenario: Scenario, gpu_bytes: int) -> Iterator[Violation]:
    if not scenario.backend_info.needs_gpu:
        return
    topology = scenario.topology
    sharing = topology.ranks if topology.colocate else topology.ranks_per_node
    sharing = sharing if topology.share_gpus else 1
    needed = sharing * rank_bytes(scenario)
    if needed > gpu_bytes:
        who = "a rank needs" if sharing == 1 else f"{sharing} ranks on one GPU need"
        yield Violation(
            "gpu_memory",
            "workload.max_tokens_per_rank",
            f"{who} at least {needed / 2**30:.1f} GiB, and a GPU has {gpu_bytes / 2**30:.1f}",
            "use fewer tokens, or give check the GPU's real size with --gpu-memory",
        )


def rank_bytes(scenario: Scenario) -> int:
    """The library's buffer, the batches, and the received rows with their expert outputs."""
    ranks, capacity = scenario.topology.ranks, scenario.capacity
    # Each token reaches at least one rank, and without a sync there is room for the worst case.
    rows, buffer = sum(scenario.tokens) // ranks, 0
    if scenario.workload.requests is not None:
        # No batch need be the largest that the scheduler allows.
        rows = 0
    if scenario.backend in ("deepep-ll", "deepep-auto"):
        rows = scenario.experts_per_rank * ranks * capacity
        buffer = deepep_low_latency.buffer_bytes(scenario)
    elif scenario.backend == "deepep":
        rows = ranks * capacity if scenario.workload.cuda_graph else rows
        buffer = sum(deepep_normal.buffer_bytes(scenario))
    elif scenario.backend == "deepep-v2":
        rows = rows if scenario.options.do_cpu_sync else ranks * capacity
        buffer = ranks * capacity * scenario.row_bytes[0]
    tensors = (rows + max(scenario.tokens)) * sum(scenario.row_bytes)
    return _CONTEXT_BYTES + buffer + scenario.workload.microbatches * tensors

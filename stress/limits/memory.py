"""A lower bound on the GPU memory that a scenario needs."""

from collections.abc import Iterator

from stress.backends.violation import Violation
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
        most = [
            key for key, size in _neighbour_bytes(scenario).items() if 2 * sharing * size > needed
        ]
        yield Violation(
            "gpu_memory",
            most[0] if most else "workload.max_tokens_per_rank",
            f"{who} at least {needed / 2**30:.1f} GiB, and a GPU has {gpu_bytes / 2**30:.1f}",
            f"{'lower it' if most else 'use fewer tokens'}, "
            "or give check the GPU's real size with --gpu-memory",
        )


def rank_bytes(scenario: Scenario) -> int:
    """The library's buffer, the batches, and the received rows with their expert outputs."""
    spec = scenario.backend_info
    rows = spec.padded_rows(scenario)
    if rows is None:
        # Each token reaches at least one rank. With requests, no batch need be the largest allowed.
        has_requests = scenario.workload.requests is not None
        rows = 0 if has_requests else sum(scenario.tokens) // scenario.topology.ranks
    tensors = (rows + max(scenario.tokens)) * sum(scenario.row_bytes)
    exchange = spec.buffer_bytes(scenario) + scenario.workload.microbatches * tensors
    return _CONTEXT_BYTES + exchange + sum(_neighbour_bytes(scenario).values())


def _neighbour_bytes(scenario: Scenario) -> dict[str, int]:
    """By the key that sets them. Each buffer is there twice: as a spare, or as it should be."""
    side, rebalance, found = scenario.workload.side_traffic, scenario.workload.rebalance, {}
    if side is not None:
        parts = sum(sum(one.parts(scenario.topology.ranks)) for one in side.operations)
        found["workload.side_traffic.size"] = 2 * parts * side.size
    if rebalance is not None:
        experts = scenario.model.layers * scenario.experts_per_rank
        found["workload.rebalance.expert_size"] = 2 * experts * rebalance.expert_size
    return found

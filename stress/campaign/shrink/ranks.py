"""Scenarios with fewer ranks, in which those that stay keep their batches and their faults."""

import copy
from collections.abc import Iterator, Sequence

from stress.campaign.settings import Data

_RANK_KEYS = ("rank", "from_rank", "to_rank")


def fewer_ranks(data: Data, involved: Sequence[int]) -> Iterator[Data]:
    """The boldest cuts first. `involved` are the ranks that the failure names."""
    nodes, size = data["topology"]["nodes"], data["topology"]["ranks_per_node"]
    ranks = _by_interest(data, involved)
    node_order = list(dict.fromkeys(rank // size for rank in ranks))
    local_order = list(dict.fromkeys(rank % size for rank in ranks))
    cuts = [(ranks[:2], 2), (ranks[:2], 1)] if len(ranks) > 2 else []
    for kept in _subsets(node_order):
        cuts.append(([node * size + local for node in kept for local in range(size)], size))
    for kept in _subsets(local_order):
        cuts.append(([node * size + local for node in range(nodes) for local in kept], len(kept)))
    if nodes > 1 and len(ranks) == 2:
        cuts.append((ranks, 2))
    for kept, kept_size in cuts:
        if (smaller := _only(data, sorted(kept), kept_size)) is not None:
            yield smaller


def _by_interest(data: Data, involved: Sequence[int]) -> list[int]:
    """All ranks. A stall often blames nobody, and then an odd batch is the best lead."""
    size = data["topology"]["ranks_per_node"]
    everyone = range(data["topology"]["nodes"] * size)
    order = [fault[key] for fault in data["faults"] for key in _RANK_KEYS if key in fault]
    order += [node * size for fault in data["faults"] for node in _nodes_of(fault)]
    order += involved
    if isinstance(tokens := data["workload"]["tokens_per_rank"], list):
        order += [tokens.index(min(tokens)), tokens.index(max(tokens))]
    return list(dict.fromkeys(rank for rank in (*order, *everyone) if rank in everyone))


def _subsets(order: list[int]) -> Iterator[list[int]]:
    """The likeliest one, two and half, the other half, and all but the least likely."""
    half = (len(order) + 1) // 2
    for subset in (order[:1], order[:2], order[:half], order[half:], order[:-1]):
        if 0 < len(subset) < len(order):
            yield subset


def _only(original: Data, kept: list[int], size: int) -> Data | None:
    """With these ranks, `size` on a node. None if a fault would lose its target."""
    data = copy.deepcopy(original)
    topology, workload = data["topology"], data["workload"]
    old_size = topology["ranks_per_node"]
    ranks = {rank: at for at, rank in enumerate(kept)}
    nodes = {rank // old_size: at // size for rank, at in reversed(ranks.items())}
    for fault in data["faults"]:
        targets = [fault[key] for key in _RANK_KEYS if key in fault]
        if not (set(targets) <= ranks.keys() and set(_nodes_of(fault)) <= nodes.keys()):
            return None
        fault |= {key: ranks[fault[key]] for key in _RANK_KEYS if key in fault}
        if "node" in fault:
            fault["node"] = nodes[fault["node"]]
        if "link" in fault:
            fault["link"] = [nodes[end] for end in fault["link"]]
    if isinstance(data["rdma_schedule"], list):
        holds = [
            hold | {key: ranks.get(hold[key]) for key in _RANK_KEYS if key in hold}
            for hold in data["rdma_schedule"]
        ]
        data["rdma_schedule"] = [hold for hold in holds if None not in hold.values()] or "prompt"
    topology |= {"nodes": len(kept) // size, "ranks_per_node": size}
    if "hosts" in topology and not topology["colocate"]:
        topology["hosts"] = [topology["hosts"][rank // old_size] for rank in kept[::size]]
    if "nvlink_domain" in topology:
        topology["nvlink_domain"] = topology["nvlink_domain"] // old_size * size
    if isinstance(workload["tokens_per_rank"], list):
        workload["tokens_per_rank"] = [workload["tokens_per_rank"][rank] for rank in kept]
    if len(order := workload.get("side_traffic", {}).get("when", ())) > 1:
        workload["side_traffic"]["when"] = [order[rank % len(order)] for rank in kept]
    for key, numbers in (("rank", ranks), ("node", nodes)):
        if key in workload["routing"]:
            workload["routing"][key] = numbers.get(workload["routing"][key], 0)
    return data


def _nodes_of(fault: Data) -> list[int]:
    return [fault["node"]] if "node" in fault else list(fault.get("link", ()))

"""Turns the waits in EP kernels into suspects: ranks, a node or a rail."""

from collections import Counter
from collections.abc import Iterator

from stress.analysis.wait_graph import WaitGraph
from stress.kinds import Phase
from stress.triage.diagnose.ep_waits import EPWaits
from stress.triage.diagnose.findings import Suspect, listed

MAX_SUSPECTS = 16
_OR_ITS_PATH = ". Either the rank or its network path may be at fault"


def wait_suspects(waits: EPWaits, folded: bool) -> list[Suspect]:
    """A suspect node or rail first, then the ends of the chains, by how many wait behind each.

    `folded` says that Ray deduplicated the log, so a rank with no line may have printed one.
    """
    size, graph, reporters = waits.ranks_per_node, waits.graph, waits.reporters
    if not folded and (found := late_or_cut_off(waits)):
        return found[:MAX_SUSPECTS]
    if not folded and why_undecided(waits):
        return []
    crossing = graph.between_nodes(size)
    remote = crossing.waiters
    # A wait inside a node is for all of its ranks, so any neighbour that waits holds it up.
    held_nodes = {rank // size for rank in graph.awaits}
    held = {rank for rank in waits.waiting_in_node if rank // size in held_nodes}
    ends = [rank for rank in graph.ends if rank not in held]
    behind = {rank: graph.behind(rank) for rank in ends[: 8 * MAX_SUSPECTS]}
    silent = [rank for rank in ends if rank not in reporters]
    found = [] if folded else [*_node(silent, size), *_rail(crossing, silent, size)]
    if found and (lone := _lone_waiter(crossing)) is not None:
        reason = "only this rank waits for other nodes, so its own network path may have failed"
        found.append(Suspect("rank", [lone], reason, [lone // size]))
    # A rank that timed out is someone's victim, and a path between nodes fails more often.
    for rank in sorted(behind, key=lambda r: (r in reporters, -len(behind[r]), r not in remote, r)):
        reason = f"it holds up {listed('rank', behind[rank])}"
        if rank in reporters:
            reason += ", but it timed out too, without saying whom it waited for"
        elif folded:
            reason += ", though Ray folded repeated lines and its own timeout may be among them"
        else:
            reason += " and has no timeout line in these logs"
        reason += _OR_ITS_PATH if rank in remote else ""
        found.append(Suspect("rank", [rank], reason, [rank // size]))
    # A silent forwarder may itself be waiting for the origin, without its line in this log.
    forwarders = {
        edge.origin: edge.awaited
        for edge in waits.edges
        if edge.origin is not None and not edge.node_local and edge.awaited not in graph.awaits
    }
    for origin in sorted(forwarders.keys() - {*behind, *graph.awaits, *held}):
        reason = f"it sends the tokens that rank {forwarders[origin]} did not forward"
        found.append(Suspect("rank", [origin], reason, [origin // size]))
    return found[:MAX_SUSPECTS]


def late_or_cut_off(waits: EPWaits) -> list[Suspect]:
    """The ranks that explain every wait although they wait too.

    A rank that is late or cut off waits for healthy peers, so the chains lead away from it.
    """
    awaits = waits.graph.awaits
    found = _out_of_step(awaits, waits.phases, Phase.DISPATCH)
    found = found or _out_of_step(awaits, waits.phases, Phase.COMBINE)
    why = "the other ranks wait for it in another phase"
    if not found:
        found, why = _hub(awaits), "every other waiting rank waits only for it"
    return [
        Suspect(
            "rank",
            [rank],
            f"it waits for {listed('rank', awaits[rank])}, but {why}{_OR_ITS_PATH}",
            [rank // waits.ranks_per_node],
        )
        for rank in sorted(found)
    ]


def why_undecided(waits: EPWaits) -> str | None:
    """Says why nobody is named, if the only evidence against a node is one rank's timeouts."""
    size = waits.ranks_per_node
    lone = _lone_waiter(waits.graph.between_nodes(size))
    silent_by_node = Counter(rank // size for rank in waits.awaited - waits.reporters)
    if lone is None or lone // size in silent_by_node:
        return None
    if max(silent_by_node.values(), default=0) < max(2, size // 2):
        return None
    return (
        f"Only rank {lone} waits for {listed('node', silent_by_node)}. Either its own network "
        "path failed or the other side did. Add the other ranks' logs."
    )


def _lone_waiter(crossing: WaitGraph) -> int | None:
    """The only rank that waits for other nodes, if it waits for several ranks there."""
    if len(crossing.awaits) == 1 and len(crossing.waiters) > 1:
        return next(iter(crossing.awaits))
    return None


def _out_of_step(
    awaits: dict[int, set[int]], phases: dict[int, set[Phase]], phase: Phase
) -> set[int]:
    """The few ranks that wait in `phase` of the low-latency kernels while the rest wait for them.

    Each rank hears from all others in each phase, so a failed peer would stop most ranks there.
    """
    if any(len(phases.get(rank, ())) != 1 for rank in awaits):
        return set()
    # A single peer that has printed nothing may have died between two of its sends.
    few = {
        rank
        for rank, peers in awaits.items()
        if phase in phases[rank] and (len(peers) > 1 or peers <= awaits.keys())
    }
    others = awaits.keys() - few
    missed = {frozenset(awaits[rank]) for rank in few}
    if len(missed) != 1 or len(others) < 2 * len(few):
        return set()
    explained = missed.pop() | set(awaits)
    elsewhere = any(phase not in phases[rank] for rank in others)
    return few if elsewhere and all(few <= awaits[r] <= explained for r in others) else set()


def _hub(awaits: dict[int, set[int]]) -> set[int]:
    """The one rank that waits for several others, if all other ranks wait only for it."""
    several = [rank for rank, peers in awaits.items() if len(peers) > 1]
    if len(several) != 1:
        return set()
    hub = several[0]
    others = awaits.keys() - {hub}
    return {hub} if awaits[hub] <= others and all(awaits[r] == {hub} for r in others) else set()


def _node(silent: list[int], size: int) -> Iterator[Suspect]:
    nodes = {rank // size for rank in silent}
    if len(nodes) == 1 and len(silent) >= max(2, size // 2):
        reason = f"every chain of waits ends on this node, at {len(silent)} of its {size} ranks"
        yield Suspect("node", sorted(silent), reason, sorted(nodes))


def _rail(crossing: WaitGraph, silent: list[int], size: int) -> Iterator[Suspect]:
    """A rail is the GPUs that have the same index in each node. Their NICs share a switch."""
    rails = {rank % size for rank in (*crossing.waiters, *silent)}
    # A chain that runs over several nodes to one silent rank is that rank's doing.
    if len(rails) == 1 and len(crossing.waiters) > 1 and len(silent) != 1:
        ranks = sorted(silent or crossing.waiters)
        reason = f"every wait between nodes is for GPU {min(rails)} of another node"
        yield Suspect("rail", ranks, reason, [rank // size for rank in ranks], min(rails))

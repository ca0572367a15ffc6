"""A rank that is cut off or late waits for healthy peers, so the chains lead away from it."""

from collections import defaultdict

from stress.kinds import Phase
from stress.triage.findings import Edge, Suspect, listed


def cut_off(edges: list[Edge], phases: dict[int, set[Phase]], size: int) -> list[Suspect]:
    """The ranks that explain every wait. `phases` are those of the low-latency lines."""
    awaits: dict[int, set[int]] = defaultdict(set)
    for edge in edges:
        awaits[edge.rank].add(edge.awaited)
    found = _out_of_step(awaits, phases, Phase.DISPATCH)
    found = found or _out_of_step(awaits, phases, Phase.COMBINE)
    why = "the other ranks wait for it in another phase"
    if not found:
        found, why = _hub(awaits), "every wait involves it, and they wait for it in turn"
    return [
        Suspect(
            "rank",
            [rank],
            f"it waits for {listed('rank', awaits[rank])}, but {why}; or its network path",
            [rank // size],
        )
        for rank in sorted(found)
    ]


def lone_waiter(edges: list[Edge], size: int) -> int | None:
    """The only rank with waits on other nodes, if it has several. Its own NIC would do that."""
    crossing = {(e.rank, e.awaited) for e in edges if e.rank // size != e.awaited // size}
    waiters = {rank for rank, _ in crossing}
    return waiters.pop() if len(waiters) == 1 and len(crossing) > 1 else None


def _out_of_step(
    awaits: dict[int, set[int]], phases: dict[int, set[Phase]], phase: Phase
) -> set[int]:
    """Each rank hears from all others in each phase. Peers that fail would fail most ranks."""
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
    several = [rank for rank, peers in awaits.items() if len(peers) > 1]
    if len(several) != 1:
        return set()
    hub = several[0]
    others = awaits.keys() - {hub}
    return {hub} if awaits[hub] <= others and all(awaits[r] == {hub} for r in others) else set()

"""Who waits for whom, as a directed graph of ranks, whatever evidence the waits came from."""

from collections.abc import Iterable


class WaitGraph:
    def __init__(self, waits: Iterable[tuple[int, int]]) -> None:
        """Each wait is a pair: the rank that waits, and the rank that it waits for."""
        self.awaits: dict[int, set[int]] = {}  # by waiting rank, the ranks that it waits for
        self.waiters: dict[int, set[int]] = {}  # by awaited rank, the ranks that wait for it
        for rank, awaited in waits:
            self.awaits.setdefault(rank, set()).add(awaited)
            self.waiters.setdefault(awaited, set()).add(rank)

    @property
    def ends(self) -> list[int]:
        """The awaited ranks that wait for nobody. Those with the most direct waiters come first."""
        ends = self.waiters.keys() - self.awaits.keys()
        return sorted(ends, key=lambda rank: (-len(self.waiters[rank]), rank))

    @property
    def is_deadlocked(self) -> bool:
        """Whether there are waits, and every chain of them runs into a cycle."""
        return bool(self.awaits) and not self.ends

    def behind(self, rank: int) -> set[int]:
        """The ranks that wait for `rank`, directly or through others."""
        found: set[int] = set()
        frontier = {rank}
        while frontier:
            frontier = {waiter for r in frontier for waiter in self.waiters.get(r, ())} - found
            found |= frontier
        return found

    def between_nodes(self, ranks_per_node: int) -> "WaitGraph":
        """The graph of only those waits that are for a rank of another node."""
        return WaitGraph(
            (rank, peer)
            for rank, peers in self.awaits.items()
            for peer in peers
            if rank // ranks_per_node != peer // ranks_per_node
        )

"""Which of a server's processes is which rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stress.errors import CannotStart
from stress.machine.rank_processes import Role, global_ranks
from stress.targets.server_reports import FoundProcess


@dataclass(frozen=True, kw_only=True)
class PlacedRank:
    node: int
    # Of the process that runs its model.
    pid: int
    dp_rank: int
    on_gpu: bool
    env: dict[str, str]


@dataclass(frozen=True)
class Layout:
    ranks: list[PlacedRank]
    # By node and process id. An engine core stands for all the ranks of its DP group.
    ranks_of: dict[tuple[int, int], tuple[int, ...]]

    @property
    def dp_size(self) -> int:
        return 1 + max(rank.dp_rank for rank in self.ranks)

    @classmethod
    def of(cls, found: Mapping[int, Sequence[FoundProcess]], nodes: int) -> "Layout":
        """Raises `CannotStart` rather than guess, since a wrong rank is a wrong accusation."""
        processes = [(node, one) for node in sorted(found) for one in found[node]]
        numbers = global_ranks([one.process.name for _, one in processes])
        has_workers = any(one.process.name.role is Role.WORKER for _, one in processes)
        placed = [
            (own, _placed(node, one))
            for (node, one), own in zip(processes, numbers, strict=True)
            if one.process.name.role is Role.WORKER or not has_workers
        ]
        placed.sort(key=lambda pair: pair[0])
        if not placed:
            raise CannotStart(
                "the server answers, and none of its command's processes is a rank. "
                "If they run in a container or under another Ray, give server.url instead"
            )
        size = len(placed) // nodes
        wanted = [((rank,), rank // size) for rank in range(size * nodes)]
        if [(own, rank.node) for own, rank in placed] != wanted:
            seen = ", ".join(f"{one.process.title} on node {node}" for node, one in processes[:16])
            raise CannotStart(
                f"each node must hold an equal share of the ranks, in order. Found: {seen}"
            )
        pids = [(node, one.process.pid) for node, one in processes]
        return cls([rank for _, rank in placed], dict(zip(pids, numbers, strict=True)))


def _placed(node: int, found: FoundProcess) -> PlacedRank:
    process = found.process
    return PlacedRank(
        node=node, pid=process.pid, dp_rank=process.name.dp or 0, on_gpu=found.on_gpu, env=found.env
    )

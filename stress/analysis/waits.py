"""What the ranks' counters of rows, messages and waits say of the links."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stress.analysis.evidence import CountedWait
from stress.analysis.links import LinkFinding, Pair
from stress.markers.status import RankCounters

# A slow link is waited for this many times as long as the usual one, load for load.
FACTOR = 4.0
# About a millisecond of a GPU's clock, for each pair of ranks and each step.
MARGIN_CYCLES = 2e6
_LAST_BINS = 5


def counted_waits(accounts: Mapping[int, RankCounters]) -> tuple[CountedWait, ...] | None:
    """Whom each rank awaits. None if the route counts no messages."""
    if not any(account.peers["sent"].any() for account in accounts.values()):
        return None
    return tuple(
        CountedWait(
            rank=rank,
            peer=peer,
            sent=int(accounts[peer].peers["sent"][rank]),
            received=int(account.peers["received"][peer]),
            idle_s=account.idle_s,
        )
        for rank, account in accounts.items()
        for peer in np.flatnonzero(account.peers["awaited"]).tolist()
        if peer in accounts
    )


def by_node(accounts: Sequence[RankCounters], counter: str, nodes: int) -> NDArray[np.float64]:
    """A peer counter as [receiving node, its ranks, sending node, its ranks]."""
    counts = np.stack([account.peers[counter] for account in accounts]).astype(np.float64)
    return counts.reshape(nodes, len(accounts) // nodes, nodes, -1)


def rates_in_use(
    accounts: Sequence[RankCounters], nodes: int, row_bytes: tuple[int, int], checked_steps: int
) -> dict[Pair, float]:
    """From node to node: a step's bytes over the time that the last steps spent in their calls."""
    lasts = [account.pace.calls_s[-_LAST_BINS:] for account in accounts]
    calls_s = max((float(np.median(last)) for last in lasts if len(last)), default=0.0)
    if not calls_s or not checked_steps:
        return {}
    rows = by_node(accounts, "rows", nodes).sum(axis=(1, 3)) / checked_steps
    # Rows go out in dispatch, and come back the other way in combine.
    step_bytes = rows.T * row_bytes[0] + rows * row_bytes[1]
    return {(a, b): step_bytes[a, b] / calls_s for a, b in itertools.permutations(range(nodes), 2)}


def slow_in_wait_matrix(
    accounts: Sequence[RankCounters], nodes: int, steps: int
) -> list[LinkFinding]:
    """For a library that counts how long each rank waited for each sender's rows."""
    rows = by_node(accounts, "rows", nodes)
    found = []
    for phase, load in (("dispatch", rows), ("combine", rows.transpose(2, 3, 0, 1))):
        waits = by_node(accounts, f"{phase}_wait_cycles", nodes) / max(1, steps)
        if nodes < 3 or not waits.any():
            continue
        # A late sender is awaited by its own node too, and an early receiver awaits its own node
        # too. Neither of those waits crosses a link.
        inside = np.einsum("arab->arb", waits)
        for_sender = inside.max(axis=1)[None, None]
        by_receiver = np.median(inside, axis=2)[:, :, None, None]
        excess = (waits - for_sender - by_receiver).clip(min=0).mean(axis=(1, 3))
        loads, between = load.sum(axis=(1, 3)) + 1, ~np.eye(nodes, dtype=bool)
        plain = waits.mean(axis=(1, 3))
        for target, source in itertools.permutations(range(nodes), 2):
            scaled = plain * np.maximum(1, loads[target, source] / loads)
            usual = np.quantile(scaled[between], 0.25)
            if excess[target, source] > FACTOR * usual + MARGIN_CYCLES:
                reason = (
                    f"node {source} to node {target}: in {phase}, ranks wait "
                    f"{plain[target, source]:,.0f} cycles a step for it, against {usual:,.0f}"
                )
                found.append(LinkFinding(source, target, reason))
    return found

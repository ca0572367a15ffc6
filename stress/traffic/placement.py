"""Which logical expert each physical slot holds, and how EPLB changes that.

A map is an array with a logical expert for each slot. Rank r has the slots from r * `per_rank`.
Every rank computes these by itself, so nothing here depends on the host or on chance.
"""

import heapq
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from stress.scenario.model import Model

ExpertMap = NDArray[np.int32]


def first_map(model: Model) -> ExpertMap:
    """As the engines start: the spare slots hold second copies of the first experts."""
    return np.arange(model.physical_experts, dtype=np.int32) % model.num_experts


def balanced_map(loads: NDArray[np.int64], old: ExpertMap, per_rank: int) -> ExpertMap:
    """Copies the busiest experts, then gives each copy, heaviest first, to the lightest rank.

    `loads` is by logical expert. An expert that stays on its rank keeps its slot.
    """
    copies = np.ones(len(loads), np.int64)
    for _ in range(len(old) - len(loads)):
        copies[(loads / copies).argmax()] += 1
    shares = loads / copies
    experts = np.repeat(np.arange(len(loads)), copies)
    held = [old[start : start + per_rank].tolist() for start in range(0, len(old), per_rank)]
    given: list[list[int]] = [[] for _ in held]
    with_room = [(0.0, rank) for rank in range(len(held))]
    for expert in experts[(-shares[experts]).argsort(kind="stable")].tolist():
        load, rank = heapq.heappop(with_room)
        given[rank].append(expert)
        if len(given[rank]) < len(held[rank]):
            heapq.heappush(with_room, (load + shares[expert], rank))
    return np.concatenate([_in_slots(*both) for both in zip(given, held, strict=True)])


def to_physical(tables: NDArray[np.int32], expert_map: ExpertMap) -> NDArray[np.int32]:
    """[T, P, K] logical experts as slots. The rows of a table take an expert's copies in turn."""
    return _copy_of(tables, np.arange(tables.shape[1])[:, None], expert_map)


def sources(old: ExpertMap, new: ExpertMap, per_rank: int) -> NDArray[np.int32]:
    """For each slot, one that held its new expert: itself, else its rank's, else any."""
    slots = np.arange(len(new))
    found = _copy_of(new, slots, old)
    own = {(slot // per_rank, expert): slot for slot, expert in enumerate(old.tolist())}
    for slot, expert in enumerate(new.tolist()):
        found[slot] = own.get((slot // per_rank, expert), found[slot])
    return np.where(old == new, slots, found).astype(np.int32)


def newcomers(old: ExpertMap, new: ExpertMap, per_rank: int, rank: int) -> int:
    """How many of this rank's slots get their weights from another rank."""
    senders = sources(old, new, per_rank)[rank * per_rank : (rank + 1) * per_rank] // per_rank
    return int(np.count_nonzero(senders != rank))


def _copy_of(
    experts: NDArray[np.int32], turns: NDArray[np.int64], expert_map: ExpertMap
) -> NDArray[np.int32]:
    copies = np.bincount(expert_map)
    first, by_expert = copies.cumsum() - copies, expert_map.argsort(kind="stable")
    return np.asarray(by_expert[first[experts] + turns % copies[experts]], np.int32)


def _in_slots(given: list[int], held: list[int]) -> ExpertMap:
    left, slots = Counter(given), np.full(len(held), -1, np.int32)
    for slot, expert in enumerate(held):
        if left[expert]:
            left[expert] -= 1
            slots[slot] = expert
    slots[slots < 0] = list(left.elements())
    return slots

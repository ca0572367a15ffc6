"""Ranks that keep arriving late, by more than their load and a busy host account for."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stress.markers.pace import Pace

# One slow step is an accident. This many bins in a row are a habit.
STRETCH = 5
# A straggler takes this many times what its load explains, and this much more in each step.
FACTOR = 2.0
MARGIN_S = 0.005


def tables_of(
    paces: Sequence[Pace],
) -> tuple[NDArray[np.int64], Callable[[str], NDArray[np.float64]]]:
    """The bins that every rank has, and a function that gives a field as [ranks, bins]."""
    steps = reduce(np.intersect1d, (pace.first_steps for pace in paces))
    return steps, lambda field: np.stack(
        [getattr(pace, field)[np.isin(pace.first_steps, steps)] for pace in paces]
    )


def find_stragglers(paces: Sequence[Pace], tokens: Sequence[int]) -> dict[int, str]:
    """Each straggler, with its evidence. Both arguments are by rank."""
    steps, table = tables_of(paces)
    if len(paces) < 2 or len(steps) < STRETCH:
        return {}
    loads = (
        np.array(tokens, np.float64)[:, None, None] if paces[0].loads is None else table("loads")
    )
    own_s, rows, starved_s = table("own_s"), table("rows"), table("starved_s")
    # What is left of each stretch's quickest step once the wait for a core is taken off.
    least_s = _stretches(own_s).min(axis=2) - _stretches(starved_s).mean(axis=2)
    found = {}
    for rank in np.flatnonzero(least_s.max(axis=1) > MARGIN_S).tolist():
        due_s = _stretches(_explained_s(rank, own_s, rows, loads)).max(axis=-1)
        late = np.flatnonzero(least_s[rank] > FACTOR * due_s + MARGIN_S)
        if len(late):
            took_ms, due_ms = (1e3 * np.median(times[late]) for times in (least_s[rank], due_s))
            found[rank] = (
                f"rank {rank} is slow from about step {steps[late[0]]} to "
                f"{steps[late[-1] + STRETCH - 1]}: it takes {took_ms:.1f} ms a step between its "
                f"calls, where its peers' times and its load explain {due_ms:.1f} ms"
            )
    return found


def _stretches(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return sliding_window_view(values, STRETCH, axis=-1)


def _explained_s(
    rank: int, own_s: NDArray[np.float64], rows: NDArray[np.float64], loads: NDArray[np.float64]
) -> NDArray[np.float64]:
    """For each bin, the longest that a healthy rank with this one's load would take.

    A step costs something fixed, something for each token and something for each row. So whatever
    the three prices are, a rank with at most n times a peer's tokens and rows takes at most n times
    as long. Each healthy peer gives such a bound, and a slow or idle one only gives a looser one.
    `loads` is [ranks, bins, parts]: the tokens and, with requests, the other parts of a `Load`.
    """
    more_load = ((loads[rank] + 1) / (loads + 1)).max(axis=2)
    more = np.maximum(np.maximum(more_load, (rows[rank] + 1) / (rows + 1)), 1.0)
    # A peer's time is that of its usual step, so that one lucky step sets no standard.
    padded = np.pad(own_s * more, ((0, 0), (STRETCH // 2, STRETCH // 2)), mode="reflect")
    bounds = np.sort(np.delete(np.median(_stretches(padded), axis=2), rank, axis=0), axis=0)
    explained_s: NDArray[np.float64] = bounds[(len(bounds) - 1) // 6]
    return explained_s

"""Ranks that keep arriving late, by more than their load and a busy host account for."""

from collections.abc import Sequence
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


def find_stragglers(paces: Sequence[Pace], tokens: Sequence[int]) -> dict[int, str]:
    """Each straggler, with its evidence. Both arguments are by rank."""
    steps = reduce(np.intersect1d, (pace.first_steps for pace in paces))
    if len(paces) < 2 or len(steps) < STRETCH:
        return {}

    def table(field: str) -> NDArray[np.float64]:
        """[ranks, bins]"""
        return np.stack([getattr(p, field)[np.isin(p.first_steps, steps)] for p in paces])

    own_s, rows, starved_s = table("own_s"), table("rows"), table("starved_s")
    # What is left of each stretch's quickest step once the wait for a core is taken off.
    least_s = _stretches(own_s).min(axis=2) - _stretches(starved_s).mean(axis=2)
    found = {}
    for rank in np.flatnonzero(least_s.max(axis=1) > MARGIN_S).tolist():
        due_s = _stretches(_explained_s(rank, own_s, rows, np.array(tokens))).max(axis=-1)
        late = np.flatnonzero(least_s[rank] > FACTOR * due_s + MARGIN_S)
        if len(late):
            took_ms, due_ms = (1e3 * np.median(times[late]) for times in (least_s[rank], due_s))
            found[rank] = (
                f"rank {rank} arrives late in steps {steps[late[0]]} to "
                f"{steps[late[-1] + STRETCH - 1]}: it takes {took_ms:.1f} ms a step between its "
                f"calls, where its peers' times and its load explain {due_ms:.1f} ms"
            )
    return found


def _stretches(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return sliding_window_view(values, STRETCH, axis=-1)


def _explained_s(
    rank: int, own_s: NDArray[np.float64], rows: NDArray[np.float64], tokens: NDArray[np.int64]
) -> NDArray[np.float64]:
    """For each bin, the longest that a healthy rank with this one's load would take.

    A step costs something fixed, something for each token and something for each row. So whatever
    the three prices are, a rank with at most n times a peer's tokens and rows takes at most n times
    as long. Each healthy peer gives such a bound, and a slow or idle one only gives a looser one.
    """
    more_tokens = (tokens[rank] + 1) / (tokens[:, None] + 1)
    more = np.maximum(np.maximum(more_tokens, (rows[rank] + 1) / (rows + 1)), 1.0)
    # A peer's time is that of its usual step, so that one lucky step sets no standard.
    padded = np.pad(own_s * more, ((0, 0), (STRETCH // 2, STRETCH // 2)), mode="reflect")
    bounds = np.sort(np.delete(np.median(_stretches(padded), axis=2), rank, axis=0), axis=0)
    explained_s: NDArray[np.float64] = bounds[(len(bounds) - 1) // 6]
    return explained_s

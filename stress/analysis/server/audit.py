"""Finds the rank whose experts now answer the same rows differently than before the load."""

import math
from collections.abc import Sequence

from stress.analysis.server_evidence import AuditedCall, ServerRank

# As shares of a row's length: rounding stays below the first, and a changed row exceeds the second.
_SAME, _CHANGED = 0.02, 0.25
_FEWEST_CHANGED_ROWS = 4


def changed_ranks(ranks: Sequence[ServerRank]) -> dict[int, int]:
    """For the first call in which any rank changed: each such rank, and its changed rows."""
    if any(len(rank.audits) != 3 or len(set(map(len, rank.audits))) != 1 for rank in ranks):
        return {}
    calls = [zip(*rank.audits, strict=True) for rank in ranks]
    for one_call in zip(*calls, strict=False):
        counts = {rank: _changed_rows(*audits) for rank, audits in enumerate(one_call)}
        if changed := {r: count for r, count in counts.items() if count >= _FEWEST_CHANGED_ROWS}:
            return changed
    return {}


def _changed_rows(first: AuditedCall, second: AuditedCall, now: AuditedCall) -> int:
    """A row counts only if it was steady before the load, and has arrived unchanged again."""
    calls = (first, second, now)
    rows = min(len(part) for call in calls for part in (call.received, call.experts, call.returned))
    return sum(
        first.experts[row] == second.experts[row] == now.experts[row]
        and _distance(first.received[row], second.received[row]) < _SAME
        and _distance(first.received[row], now.received[row]) < _SAME
        and _distance(first.returned[row], second.returned[row]) < _SAME
        and _distance(first.returned[row], now.returned[row]) > _CHANGED
        for row in range(rows)
    )


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    return math.dist(one, other) / (max(math.hypot(*one), math.hypot(*other)) or 1.0)

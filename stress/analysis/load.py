"""Ranks that are slow because their requests are long. Nothing is wrong with them."""

from collections.abc import Sequence

import numpy as np

from stress.analysis.stragglers import FACTOR, MARGIN_S, tables_of
from stress.markers import position as at
from stress.markers.load import Load
from stress.markers.pace import Pace
from stress.markers.position import Point, Stage
from stress.markers.status import RankStatus

_MATERIAL_SHARE = 0.25


def in_attention(status: RankStatus) -> bool:
    entered = status.position & at.POINT_MASK == Point.ATTENTION_ENTER
    return entered and at.stage_of(status.position) is Stage.STEPS


def may_be_attending(status: RankStatus, statuses: Sequence[RankStatus]) -> bool:
    """It is in attention, and no rank has got through about as much work in that layer."""
    step = status.position >> at.STEP_SHIFT
    through = [
        other.load
        for other in statuses
        if other.position > status.position and other.position >> at.STEP_SHIFT == step
    ]
    # With a load that is larger in any part, it may need any time longer than such a peer.
    return in_attention(status) and all(status.load.times(load) > 1 for load in through)


def find_loaded(paces: Sequence[Pace]) -> dict[int, str]:
    """Each rank that its peers waited for in steps in which it had far more work than they."""
    steps, table = tables_of(paces)
    if len(paces) < 2 or not len(steps):
        return {}
    own_s, loads = table("own_s"), table("loads")
    # The lower median, so that of two ranks the quicker one sets the standard.
    usual_s, usual = (np.quantile(values, 0.5, axis=0, method="lower") for values in (own_s, loads))
    more = ((loads + 1) / (usual + 1)).max(axis=2)
    late = (own_s > FACTOR * usual_s + MARGIN_S) & (more > FACTOR)
    late &= own_s <= FACTOR * more * usual_s + MARGIN_S
    found = {}
    for rank in np.flatnonzero(late.any(axis=1)).tolist():
        bins = np.flatnonzero(late[rank])
        worst = bins[own_s[rank, bins].argmax()]
        if own_s[rank, bins].sum() >= _MATERIAL_SHARE * own_s.max(axis=0).sum():
            load = Load(*(round(part) for part in loads[rank, worst].tolist()))
            found[rank] = (
                f"rank {rank} is slow with load between steps {steps[bins[0]]} and "
                f"{steps[bins[-1]]}: {load} takes it {1e3 * own_s[rank, worst]:,.0f} ms a step, "
                f"where its peers have less to do and take {1e3 * usual_s[worst]:,.0f} ms"
            )
    return found

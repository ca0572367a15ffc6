"""Separates the first cause from its echoes."""

import math

from stress.analysis.evidence import Evidence
from stress.faults.base import TIMEOUTS as TIMEOUTS
from stress.history.records import FailureRow
from stress.kinds import FailureKind, Phase
from stress.markers import position as at
from stress.markers.position import Stage
from stress.markers.status import RankStatus

# A rank says these of its peers, or of the way to them.
_COMPLAINTS = (
    *TIMEOUTS,
    FailureKind.NETWORK_ERROR,
    FailureKind.TRANSPORT_INIT,
    FailureKind.DP_BATCH_MISMATCH,
    FailureKind.UNKNOWN,
)
# The order in which one bad row would be seen. The receiver's account names the row's sender.
_BUFFERS = (
    *("loads", "weights_received", "weights_sent"),
    *("received", "sent", "side_received", "side_sent", "expert_output", "combined", None),
)
# The mismatch of a row that was routed by the expert map from before the last switch.
STALE_MAP = "stale_map"
# A kernel that traps after waiting this long has timed out, even if its message was lost.
_LONG_WAIT_S = 10.0


def first_cause(evidence: Evidence) -> FailureRow:
    seen = evidence.observations
    gaps = [row for row in seen if row.source == "markers"]
    if gaps:
        return min(gaps, key=_round)
    wrong = min(wrong_results(evidence), key=_path_order, default=None)
    deaths = unexplained_deaths(evidence)
    # A death can be reported after its echoes, since a process takes time to come down.
    if deaths and not (wrong and wrong.step is not None and wrong.step < _round(deaths[0])[0]):
        return deaths[0]
    own = own_errors(evidence)
    if wrong and not (own and _round(own[0]) <= _round(wrong)):
        return wrong
    if own or seen[0].rank is None or seen[0].kind not in TIMEOUTS:
        return own[0] if own else seen[0]
    # Timeouts expire in no useful order. The ranks further on are waiting for those behind.
    return min((row for row in seen if row.kind == seen[0].kind), key=_call_order)


def wrong_results(evidence: Evidence) -> list[FailureRow]:
    return [row for row in evidence.observations if row.kind == FailureKind.WRONG_RESULT]


def has_rechecked(status: RankStatus, wrong: FailureRow) -> bool:
    """Whether this rank has ended the step with the wrong data, and told what it found in it."""
    if wrong.step is None:
        return status.position >= at.stage_exit(Stage.WARMUP)
    return status.steps > wrong.step and not status.unreported_mismatch


def unexplained_deaths(evidence: Evidence) -> list[FailureRow]:
    """Of a node's agent, or of a rank that had given no reason."""
    return [row for row in _first_words(evidence) if row.kind == FailureKind.PROCESS_DIED]


def own_errors(evidence: Evidence) -> list[FailureRow]:
    """Errors that began in the rank that reports them."""
    others = (*_COMPLAINTS, FailureKind.PROCESS_DIED)
    return [
        row
        for row in _first_words(evidence)
        if (row.kind not in others or _raised_outside_a_call(evidence, row))
        and not trapped_while_waiting(evidence, row)
    ]


def trapped_while_waiting(evidence: Evidence, row: FailureRow) -> bool:
    if row.kind != FailureKind.LAUNCH_FAILURE or row.rank is None:
        return False
    status = evidence.first_statuses[row.rank]
    return evidence.schedule.waits(status.position) and status.idle_s > _LONG_WAIT_S


def _raised_outside_a_call(evidence: Evidence, row: FailureRow) -> bool:
    """An exception that nobody recognises is no complaint if the rank needed no peer just then."""
    if row.kind != FailureKind.UNKNOWN or row.rank is None:
        return False
    position = evidence.statuses[row.rank].position
    return not (evidence.schedule.waits(position) or evidence.schedule.overlaps(position))


def _first_words(evidence: Evidence) -> list[FailureRow]:
    """Each observer's first observation. What a rank says after a failure follows from it."""
    first: dict[tuple[int | None, int | None], FailureRow] = {}
    for row in evidence.observations:
        if row.source != "check":
            first.setdefault((row.rank, row.node), row)
    return list(first.values())


def _round(row: FailureRow) -> tuple[float, float]:
    if row.step is None:
        return (math.inf, 0) if row.phase in (None, "unknown") else (-1, 0)
    return row.step, row.layer or 0


def _call_order(row: FailureRow) -> tuple[tuple[float, float], int]:
    return _round(row), list(Phase).index(Phase(row.phase or Phase.UNKNOWN))


def _path_order(row: FailureRow) -> tuple[tuple[float, float], int, bool, int]:
    """A stale map also makes rows go missing, which says less."""
    return _round(row), _BUFFERS.index(row.buffer), row.mismatch != STALE_MAP, row.rank or 0

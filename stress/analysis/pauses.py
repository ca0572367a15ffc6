"""Tells a node or a rank that is lost from one that has only paused, or that answers late."""

import math

from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import TIMEOUTS, trapped_while_waiting
from stress.history.records import FailureRow
from stress.markers.status import RankStatus

# The ranks that wait for a stopped one may have begun to wait, or been looked at, this much sooner.
_SLACK_S = 0.4


def lost_nodes(evidence: Evidence, first: FailureRow) -> frozenset[int]:
    """Those whose agent has died, or has been silent for as long as the job would wait."""
    limit_s = longest_pause_s(evidence, first)
    return frozenset(
        node for node in evidence.silent_nodes if evidence.silence_s.get(node, math.inf) >= limit_s
    )


def is_frozen(evidence: Evidence, first: FailureRow, rank: int) -> bool:
    """Whether a signal had stopped it at the failure, and for as long as the job would wait."""
    limit_s = longest_pause_s(evidence, first) - _SLACK_S
    then, now = evidence.first_statuses[rank], evidence.statuses[rank]
    return then.stopped and max(_stopped_s(then), _stopped_s(now)) >= limit_s


def may_only_be_paused(evidence: Evidence, first: FailureRow) -> list[int]:
    """The ranks that are still stopped, and not yet for long enough to be called frozen."""
    return [
        then.rank
        for then, now in zip(evidence.first_statuses, evidence.statuses, strict=True)
        if then.stopped and now.stopped and not is_frozen(evidence, first, then.rank)
    ]


def longest_pause_s(evidence: Evidence, first: FailureRow) -> float:
    if first.rank is None or not (first.kind in TIMEOUTS or trapped_while_waiting(evidence, first)):
        return evidence.deadline_s
    # The library gave up, and its timeout may be shorter than the deadline.
    return min(evidence.deadline_s, evidence.first_statuses[first.rank].idle_s)


def _stopped_s(status: RankStatus) -> float:
    return status.idle_s - status.ran_s if status.stopped else 0.0

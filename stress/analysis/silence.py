"""Tells a node that is lost from one that has only paused, or whose agent answers late."""

import math

from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import TIMEOUTS, trapped_while_waiting
from stress.history.records import FailureRow


def lost_nodes(evidence: Evidence, first: FailureRow) -> frozenset[int]:
    """Those whose agent has died, or has been silent for as long as the job would wait."""
    limit_s = evidence.deadline_s
    if first.rank is not None and (
        first.kind in TIMEOUTS or trapped_while_waiting(evidence, first)
    ):
        # The library gave up, and its timeout may be shorter than the deadline.
        limit_s = min(limit_s, evidence.first_statuses[first.rank].idle_s)
    return frozenset(
        node for node in evidence.silent_nodes if evidence.silence_s.get(node, math.inf) >= limit_s
    )

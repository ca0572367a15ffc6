"""Wrong data that a library handed out beside a fault, when it should have raised an error."""

from collections.abc import Sequence

from stress.analysis.masks import MASKED
from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.scenario.rank_faults import Corrupt, KernelFault, Skip
from stress.scenario.schema import Scenario


def wrong_data_beside(
    scenario: Scenario, first: FailureRow | None, seen: Sequence[FailureRow], shared_gpus: bool
) -> FailureRow | None:
    """A mask of a sound peer, or else the earliest that is not the first cause or the fault's."""
    if first is None:
        return None
    # No fault makes a library mask a sound peer, so that never passes for a fault's effect.
    for row in seen if scenario.faults or first.mismatch != MASKED else ():
        if row.mismatch == MASKED:
            return row
    if first.kind == FailureKind.WRONG_RESULT or not scenario.faults:
        return None
    # Shrink mode has its own rule. On one card, a kernel's fault cuts its neighbours' waits short.
    if scenario.survives or any(
        isinstance(fault, Corrupt | Skip) or (isinstance(fault, KernelFault) and shared_gpus)
        for fault in scenario.faults
    ):
        return None
    return min(
        (row for row in seen if row.kind == FailureKind.WRONG_RESULT),
        key=lambda row: (row.step or 0, row.layer or 0, row.buffer != "received"),
        default=None,
    )

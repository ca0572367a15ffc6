"""Wrong data that a library handed out beside another failure, instead of raising an error."""

from collections.abc import Sequence

from stress.analysis.injection import is_injected
from stress.analysis.masks import MASKED
from stress.history.records import FailureRow
from stress.kinds import MISCOUNTED, FailureKind
from stress.scenario.schema import Scenario


def wrong_data_beside(
    scenario: Scenario, first: FailureRow | None, seen: Sequence[FailureRow], shared_gpus: bool
) -> FailureRow | None:
    """Wrong data that fails the run even if `first` was expected. A masked sound peer counts."""
    if first is None:
        return None
    # No fault makes a library mask a sound peer, so that never passes for a fault's effect.
    for row in seen if scenario.faults or first.mismatch != MASKED else ():
        if row.mismatch == MASKED:
            return row
    spoilers = [fault for fault in scenario.faults if fault.spoils_data]
    # A fault that alters one row must not excuse a wrong count, or the rows of a later step.
    every_fault = range(len(scenario.faults))
    for row in seen if spoilers else ():
        both_are_data = first.kind == row.kind == FailureKind.WRONG_RESULT
        needs_a_fault = both_are_data or row.mismatch == MISCOUNTED
        if needs_a_fault and not is_injected(scenario, every_fault, row, waited_s=0.0):
            return row
    if first.kind == FailureKind.WRONG_RESULT:
        # Data that was wrong before any fault spoiled it must not pass for that fault's effect.
        step = -1 if first.step is None else first.step
        is_earlier = all(step < fault.earliest_step(scenario) for fault in spoilers)
        return first if spoilers and is_earlier else None
    # With no fault and no expectation, the first cause fails the run by itself.
    if not (scenario.faults or scenario.expect.a_failure):
        return None
    # Shrink mode has its own rule. On one card, a kernel's fault cuts its neighbours' waits short.
    is_a_loss = first.kind in (FailureKind.PROCESS_DIED, FailureKind.STALL)
    kernel_failed = any(fault.fails_a_kernel for fault in scenario.faults)
    if spoilers or (scenario.survives and is_a_loss) or (kernel_failed and shared_gpus):
        return None
    return min(
        (row for row in seen if row.kind == FailureKind.WRONG_RESULT),
        key=lambda row: (row.step or 0, row.layer or 0, row.buffer != "received"),
        default=None,
    )

"""Whether a failure was injected: a fault that can cause it had fired. Blame never reads this."""

from collections.abc import Collection

from stress.analysis.masks import MASKED
from stress.faults.base import Fault, Symptom
from stress.fields.steps import START_PHASES
from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.scenario.schema import Scenario


def is_injected(
    scenario: Scenario, fired: Collection[int], failure: FailureRow | None, waited_s: float
) -> bool:
    """`waited_s` is the time from the last progress to the failure."""
    if failure is None or failure.mismatch == MASKED:
        return False
    symptom = Symptom(failure.kind, failure.step, waited_s, failure.mismatch)
    faults = (scenario.faults[index] for index in fired)
    return any(_came_in_time(scenario, one, failure) and one.can_cause(symptom) for one in faults)


def _came_in_time(scenario: Scenario, fault: Fault, failure: FailureRow) -> bool:
    """Ranks go on after a failure, and fire their later faults. One may be a step ahead."""
    step = -1 if fault.phase in START_PHASES else fault.earliest_step(scenario)
    if failure.step is None and failure.phase not in START_PHASES:
        return True
    failed_in = -1 if failure.step is None else failure.step
    return step <= failed_in + (failure.kind != FailureKind.WRONG_RESULT)

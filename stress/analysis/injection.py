"""Whether a failure was injected: a fault that can cause it had fired. Blame never reads this."""

import math
from collections.abc import Collection

from stress.analysis.first_cause import TIMEOUTS
from stress.analysis.masks import MASKED
from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.scenario import rank_faults as kinds
from stress.scenario.cluster_faults import FreezeNode, KillNode, NetworkFault
from stress.scenario.rdma import RdmaStall
from stress.scenario.route_faults import Drop
from stress.scenario.schema import Fault, Scenario

_BROKEN_CONNECTION = (FailureKind.NETWORK_ERROR, FailureKind.TRANSPORT_INIT, FailureKind.UNKNOWN)
# A library that has waited too long may also raise an error of its own, trap or abort.
_GIVING_UP = (*_BROKEN_CONNECTION, FailureKind.LAUNCH_FAILURE, FailureKind.PROCESS_DIED)
_SHORTEST_TIMEOUT_S = 0.5
_RANK_WAITS = kinds.Freeze | kinds.Hang | kinds.Delay | kinds.SmContention
_WAITS = _RANK_WAITS | FreezeNode | NetworkFault | RdmaStall | Drop


def is_injected(
    scenario: Scenario, fired: Collection[int], failure: FailureRow | None, waited_s: float
) -> bool:
    """`waited_s` is the time from the last progress to the failure."""
    if failure is None or failure.mismatch == MASKED:
        return False
    faults = (scenario.faults[index] for index in fired)
    return any(
        _came_in_time(fault, failure) and _can_cause(fault, failure, waited_s) for fault in faults
    )


def _came_in_time(fault: Fault, failure: FailureRow) -> bool:
    """Ranks go on after a failure, and fire their later faults. One may be a step ahead."""
    step = -1 if getattr(fault, "phase", None) in kinds.START_PHASES else fault.step
    if failure.step is None and failure.phase not in kinds.START_PHASES:
        return True
    failed_in = -1 if failure.step is None else failure.step
    return step <= failed_in + (failure.kind != FailureKind.WRONG_RESULT)


def _can_cause(fault: Fault, failure: FailureRow, waited_s: float) -> bool:
    """A kind that is not listed can cause anything, so it is never taken for a real failure."""
    kind = failure.kind
    if isinstance(fault, kinds.LongContext):
        # It is load, which the system under test must bear.
        return False
    if isinstance(fault, kinds.Corrupt):
        return kind == FailureKind.WRONG_RESULT
    if isinstance(fault, kinds.Kill | KillNode):
        return kind in (*TIMEOUTS, *_GIVING_UP)
    if not isinstance(fault, _WAITS):
        return True
    if isinstance(fault, NetworkFault) and kind in _BROKEN_CONNECTION:
        return True
    duration_s = getattr(fault, "duration", None) or math.inf
    # A rank that has come to a later step is no longer held up by its fault.
    is_over = isinstance(fault, _RANK_WAITS) and (failure.step or 0) > fault.last_step + 1
    if is_over and duration_s < math.inf:
        return False
    gave_up = kind in TIMEOUTS or (kind in _GIVING_UP and waited_s >= _SHORTEST_TIMEOUT_S)
    # TCP's back-off can double the length of an outage.
    return gave_up and duration_s >= waited_s / 2

"""In shrink mode: did the other ranks go on without the ones that were lost?"""

from collections.abc import Collection, Sequence

from stress.analysis.verdict import batches_due
from stress.analysis.wording import numbered
from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.markers.status import RankStatus
from stress.scenario.schema import Scenario


def survival_problem(
    scenario: Scenario,
    lost: Collection[int],
    statuses: Sequence[RankStatus],
    observations: Sequence[FailureRow],
) -> str | None:
    survivors = [status for status in statuses if status.rank not in lost]
    if not survivors:
        return "no rank survived"
    for row in observations:
        if row.kind == FailureKind.WRONG_RESULT and row.rank not in lost:
            return f"rank {row.rank} went on with wrong data: {row.message}"
    if unfinished := [status.rank for status in survivors if not status.done]:
        return f"{numbered('rank', unfinished)} did not go on to the end"
    for status in survivors:
        if set(status.masked) != set(lost):
            return f"rank {status.rank} masked {list(status.masked)}, and {sorted(lost)} was lost"
        if status.checked_batches != batches_due(scenario, status.steps):
            return f"rank {status.rank} went on without all its checks"
    return None

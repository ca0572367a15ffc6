"""After a CUDA error: the same run with a sync after each operation, to find the faulty one."""

from collections.abc import Callable
from typing import Any

from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.scenario.schema import Scenario

RUN_ID = "rerun"
# A kernel's fault comes up as one of these in whichever call is next.
_ASYNCHRONOUS = (
    FailureKind.ILLEGAL_ADDRESS,
    FailureKind.LAUNCH_FAILURE,
    FailureKind.DEVICE_ASSERT,
    FailureKind.CUBLAS_FAILURE,
)


def find_faulty_operation(
    scenario: Scenario, first: FailureRow, run: Callable[[Scenario], dict[str, Any]]
) -> dict[str, Any] | None:
    """The `rerun` of `verdict.json`, or None if none is due."""
    compute = scenario.workload.compute
    if compute is None or compute.sync or not compute.rerun or first.kind not in _ASYNCHRONOUS:
        return None
    changes = {
        "compute": compute.model_copy(update={"sync": True}),
        # The error may have come up a step after the kernel that caused it, but never before.
        "steps": (first.step or 0) + 1,
        "duration": None,
    }
    workload = scenario.workload.model_copy(update=changes)
    result = run(scenario.model_copy(update={"workload": workload}))
    failure = result["failure"] or {}
    again = failure.get("kind") in _ASYNCHRONOUS
    found = {key: failure.get(key) if again else None for key in ("operation", "kind", "rank")}
    if found["operation"]:
        said = f"the fault is in {found['operation']} on rank {found['rank']}: {found['kind']}"
    elif again:
        said = f"{found['kind']} came up again, outside any operation"
    elif result["outcome"] == "clean":
        said = "the error did not come back, so it may depend on timing"
    else:
        said = f"the run ended otherwise: {result['reason']}"
    return {**found, "message": f"with a sync after each operation, {said}", "path": result["path"]}

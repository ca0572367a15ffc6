"""What `check` predicts: the limits of the back end, the GPU and the requests that are crossed."""

from collections.abc import Iterator

from stress.backends.violation import Violation
from stress.limits import memory, requests
from stress.scenario.schema import Scenario

DEFAULT_GPU_BYTES = 80 * 2**30


def predict(scenario: Scenario, gpu_bytes: int = DEFAULT_GPU_BYTES) -> list[Violation]:
    return list(dict.fromkeys(violations(scenario, gpu_bytes)))


def violations(scenario: Scenario, gpu_bytes: int = DEFAULT_GPU_BYTES) -> Iterator[Violation]:
    """The walk over the requests is slow, and comes last."""
    if scenario.server is not None:
        return
    yield from scenario.backend_info.limits(scenario)
    if scenario.model.has_ue8m0_scales and not scenario.backend_info.takes_ue8m0_scales:
        message = f"{scenario.backend} is not known to take UE8M0 scales"
        yield Violation("dtype", "model.dtype", message, "use fp8")
    yield from memory.violations(scenario, gpu_bytes)
    if scenario.workload.requests is not None:
        yield from requests.walk(scenario, gpu_bytes).violations

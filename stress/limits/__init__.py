"""What `check` predicts: the limits of each back end that a scenario crosses."""

from collections.abc import Callable, Iterator

from stress.limits import deepep_elastic, deepep_low_latency, deepep_normal, memory, requests
from stress.limits.violation import Violation
from stress.scenario.schema import Scenario

DEFAULT_GPU_BYTES = 80 * 2**30


def _both_modes(scenario: Scenario) -> Iterator[Violation]:
    """Each mode's limits. The buffer that they share is the larger of the two."""
    for violation in deepep_normal.violations(scenario):
        # Only the low-latency kernels are captured in graphs.
        if violation.limit not in ("buffer_unused", "graph_padding"):
            yield violation
    for violation in deepep_low_latency.violations(scenario):
        # With no requests, a batch over the capacity goes to the normal kernels.
        if violation.limit != "capacity":
            yield violation


_RULES: dict[str, Callable[[Scenario], Iterator[Violation]]] = {
    "deepep": deepep_normal.violations,
    "deepep-ll": deepep_low_latency.violations,
    "deepep-auto": _both_modes,
    "deepep-v2": deepep_elastic.violations,
}


def predict(scenario: Scenario, gpu_bytes: int = DEFAULT_GPU_BYTES) -> list[Violation]:
    return list(dict.fromkeys(violations(scenario, gpu_bytes)))


def violations(scenario: Scenario, gpu_bytes: int = DEFAULT_GPU_BYTES) -> Iterator[Violation]:
    """The walk over the requests is slow, and comes last."""
    if rules := _RULES.get(scenario.backend):
        yield from rules(scenario)
    yield from memory.violations(scenario, gpu_bytes)
    if scenario.workload.requests is not None:
        yield from requests.walk(scenario, gpu_bytes).violations

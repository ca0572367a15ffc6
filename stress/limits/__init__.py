"""What `check` predicts: the limits of each back end that a scenario crosses."""

from collections.abc import Callable, Iterator

from stress.limits import deepep_elastic, deepep_low_latency, deepep_normal, memory
from stress.limits.violation import Violation
from stress.scenario.schema import Scenario

DEFAULT_GPU_BYTES = 80 * 2**30
_RULES: dict[str, Callable[[Scenario], Iterator[Violation]]] = {
    "deepep": deepep_normal.violations,
    "deepep-ll": deepep_low_latency.violations,
    "deepep-v2": deepep_elastic.violations,
}


def predict(scenario: Scenario, gpu_bytes: int = DEFAULT_GPU_BYTES) -> list[Violation]:
    rules = _RULES.get(scenario.backend)
    return [*(rules(scenario) if rules else ()), *memory.violations(scenario, gpu_bytes)]

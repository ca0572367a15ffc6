"""What `check` predicts: the limits of each back end that a scenario crosses."""

from stress.limits.violation import Violation
from stress.scenario.schema import Scenario


def predict(scenario: Scenario, gpu_bytes: int = 80 * 2**30) -> list[Violation]:
    return []

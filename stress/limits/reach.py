"""What a scenario asks for in a step that its run never comes to."""

from collections.abc import Iterator

from stress.backends.violation import Violation
from stress.scenario.schema import Scenario


def out_of_reach(scenario: Scenario) -> Iterator[Violation]:
    steps = scenario.workload.steps
    asked = {f"faults[{index}].step": fault.step for index, fault in enumerate(scenario.faults)}
    for field, step in {**asked, "expect.step": scenario.expect.step}.items():
        if steps is not None and step is not None and step >= steps:
            yield Violation(
                limit="last_step",
                field=field,
                message=f"step {step} never comes: the last is {steps - 1}, so the run cannot pass",
                fix=f"set workload.steps to {step + 1} or more, or choose an earlier step",
                step=step,
                threshold=steps,
            )

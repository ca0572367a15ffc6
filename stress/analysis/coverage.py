"""Whether a clean run with requests went on for long enough to carry the load that it asked for."""

from stress.scenario.schema import Scenario
from stress.traffic.plan import Plan


def load_left_out(scenario: Scenario, steps: int) -> str | None:
    """The plan is a function of the scenario, so it says what these steps held."""
    if scenario.workload.requests is None:
        return None
    prompts = {
        i: one.added_request[0] for i, one in enumerate(scenario.faults) if one.added_request
    }
    plan, served = Plan(scenario), False
    for _ in range(steps):
        for batch in next(plan).batches:
            served |= batch.tokens > 0
            for index in batch.prefilled_faults:
                del prompts[index]
        if served and not prompts:
            return None
    for index, tokens in prompts.items():
        return (
            f"the run ended before the {tokens:,} tokens of faults[{index}] were prefilled: "
            "give it more steps"
        )
    return "every request was turned away" if plan.turned_away else None

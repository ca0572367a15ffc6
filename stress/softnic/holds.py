"""The holds of `rdma_schedule`, as a function of the scenario alone."""

from collections.abc import Iterator
from random import Random
from typing import Any

from stress.kinds import Phase
from stress.scenario.rdma import Hold
from stress.scenario.schema import Scenario

# An adversarial schedule has one hold of these in each round, beside a brief one in some rounds.
# Queue pairs that carry only atomics come first: nothing waits for a credit that is not needed
# yet, so these are the ones that can stay back into a later call.
_TARGETS = {"atomics": 5, "one queue pair": 2, "one peer": 1, "data": 1, "some": 1}
_MOST_CALLS = 5
_BRIEF_ROUNDS = 0.4


def call_of(hold: Hold, layers: int) -> int:
    """The dispatches and combines of a run's steps are numbered together, from 0."""
    return 2 * (hold.step * layers + hold.layer) + (hold.phase is Phase.COMBINE)


def holds_of(scenario: Scenario) -> Iterator[Hold]:
    """In the order of their first calls. An adversarial schedule goes on for ever."""
    schedule, layers = scenario.rdma_schedule, scenario.model.layers
    if isinstance(schedule, list):
        yield from sorted(schedule, key=lambda hold: call_of(hold, layers))
    round_index = 0
    while schedule == "adversarial":
        random = Random(f"{scenario.seed}/holds/{round_index}")
        step, layer = divmod(round_index, layers)
        place: dict[str, Any] = {"step": step, "layer": layer, "seed": random.randrange(2**31)}
        # The first round always has it, so that even one step meets a hold.
        if round_index == 0 or random.random() < _BRIEF_ROUNDS:
            yield Hold(**place, calls=2, share=0.3, passes=random.randint(1, 2))
        yield Hold(
            **place,
            phase=random.choice((Phase.DISPATCH, Phase.DISPATCH, Phase.COMBINE)),
            **_target(scenario, random),
        )
        round_index += 1


def _target(scenario: Scenario, random: Random) -> dict[str, Any]:
    """Every call waits for its data, so a long hold on that would only make the run slow."""
    (target,) = random.choices(list(_TARGETS), list(_TARGETS.values()))
    calls = random.randint(3, _MOST_CALLS)
    if target == "atomics":
        return {"carrying": "atomics", "calls": calls, "passes": random.choice((None, None, 12))}
    if target == "one queue pair":
        return {"qp": random.randrange(1, 2**10), "calls": calls}
    if target == "one peer":
        end = random.choice(("from_rank", "to_rank"))
        return {end: random.randrange(scenario.topology.ranks), "passes": random.randint(2, 6)}
    if target == "data":
        return {"carrying": "data", "share": 0.5, "passes": random.randint(1, 3)}
    return {"share": 0.02, "calls": random.randint(1, 3)}

"""The holds of `rdma_schedule`, as a function of the scenario alone."""

import itertools
from collections.abc import Iterator
from random import Random
from typing import Any

from stress.kinds import Phase
from stress.scenario.rdma_schedule import Hold
from stress.scenario.schema import Scenario

# The share of an adversarial schedule's rounds in which each kind of hold begins.
_BRIEF, _LONG, _AIMED = 0.3, 0.6, 0.5


def call_of(hold: Hold, layers: int) -> int:
    """The dispatches and combines of a run's steps are numbered together, from 0."""
    return 2 * (hold.step * layers + hold.layer) + (hold.phase is Phase.COMBINE)


def holds_of(scenario: Scenario) -> Iterator[Hold]:
    """In the order of their first calls. An adversarial schedule goes on for ever."""
    schedule, layers = scenario.rdma_schedule, scenario.model.layers
    if schedule == "adversarial":
        for index in itertools.count():
            yield from sorted(_draw_round(scenario, index), key=lambda one: call_of(one, layers))
    elif isinstance(schedule, list):
        yield from sorted(schedule, key=lambda one: call_of(one, layers))


def _draw_round(scenario: Scenario, index: int) -> Iterator[Hold]:
    random = Random(f"{scenario.seed}/holds/{index}")
    step, layer = divmod(index, scenario.model.layers)

    def hold(**keys: Any) -> Hold:
        if "share" in keys:
            keys["seed"] = random.randrange(2**31)
        return Hold(step=step, layer=layer, **keys)

    def either_call() -> Phase:
        return random.choice((Phase.DISPATCH, Phase.COMBINE))

    # The first round always has one, so that even a single step meets a hold.
    if index == 0 or random.random() < _BRIEF:
        yield hold(calls=2, share=0.3, passes=random.randint(1, 2))
    # Nothing waits for a credit that is not needed yet, so these can stay back into later calls.
    if random.random() < _LONG:
        passes = random.choice((None, None, None, random.randint(8, 40)))
        yield hold(
            phase=either_call(), calls=random.randint(3, 6), carrying="atomics", passes=passes
        )
    # Every call waits for its data, so these are narrow or short. More would only slow the run.
    if random.random() < _AIMED:
        peer = {random.choice(("from_rank", "to_rank")): random.randrange(scenario.topology.ranks)}
        aims: list[dict[str, Any]] = [
            {"qp": random.randrange(2**10), "calls": random.randint(1, 4)},
            {"share": 0.02, "calls": random.randint(1, 4)},
            {**peer, "passes": random.randint(2, 6)},
            {"carrying": "data", "share": 0.5, "passes": random.randint(1, 3)},
        ]
        yield hold(phase=either_call(), **random.choice(aims))

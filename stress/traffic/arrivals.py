"""The seeded stream of requests, in the order in which they arrive."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stress.scenario.requests import Fixed, Ladder, Lengths, Lognormal, Requests
from stress.scenario.schema import Scenario

_DRAWS_AT_ONCE = 256


class Request(NamedTuple):
    # On the plan's clock, which counts steps.
    arrival: int
    prompt: int
    output: int
    # The index of the `long_context` fault that it comes from.
    fault: int | None = None


def arrivals(scenario: Scenario) -> Iterator[Request]:
    spec = scenario.workload.requests
    assert spec is not None
    timing, prompts, outputs = (np.random.default_rng([scenario.seed, n]) for n in (3, 4, 5))
    drawn = map(
        Request,
        heapq.merge(_poisson(spec.poisson_rate, timing), _bursts(spec)),
        _lengths(scenario, spec.prompt, prompts),
        _lengths(scenario, spec.output, outputs),
    )
    step_ms = 1000 * spec.step_time
    recorded = (
        Request(math.floor(time_ms / step_ms + 1e-9), prompt, output)
        for time_ms, prompt, output in (spec.trace.requests() if spec.trace else ())
    )
    merged = heapq.merge(recorded, drawn, key=lambda request: request.arrival)
    return itertools.islice(merged, spec.count)


def ladder(scenario: Scenario, spec: Ladder) -> list[int]:
    """An int32 limit is the first length at which a tensor has 2**31 or 2**32 elements or bytes."""
    model, heads = scenario.model, scenario.local_heads
    widths = (model.hidden, heads * model.qk_dim, heads * model.value_dim)
    edges = {2**power for power in range(25)}
    edges |= {-(-limit // width) for limit in (2**30, 2**31, 2**32) for width in widths}
    rungs = {edge + offset for edge in edges for offset in (-1, 0, 1)} | {spec.min, spec.max}
    return sorted(rung for rung in rungs if spec.min <= rung <= spec.max)


def _poisson(rate: float, rng: np.random.Generator) -> Iterator[int]:
    clock = 0.0
    while rate:
        for gap in rng.exponential(1 / rate, _DRAWS_AT_ONCE).tolist():
            clock += gap
            yield int(clock)


def _bursts(spec: Requests) -> Iterator[int]:
    if spec.burst is not None:
        for step in itertools.count(0, spec.burst.every) if spec.burst.every else [0]:
            yield from itertools.repeat(step, spec.burst.size)


def _lengths(scenario: Scenario, spec: Lengths, rng: np.random.Generator) -> Iterator[int]:
    if isinstance(spec, Fixed):
        yield from itertools.repeat(spec.tokens)
    elif isinstance(spec, Ladder):
        yield from itertools.cycle(ladder(scenario, spec))
    else:
        while True:
            if isinstance(spec, Lognormal):
                drawn = rng.lognormal(math.log(spec.median), spec.sigma, _DRAWS_AT_ONCE)
                yield from drawn.round().clip(spec.min, spec.max).astype(int).tolist()
            else:
                yield from rng.integers(spec.min, spec.max + 1, _DRAWS_AT_ONCE).tolist()

"""The seeded requests that a server is sent, each with its time."""

import itertools
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from stress.scenario.schema import Scenario
from stress.scenario.server import Quiet
from stress.traffic.arrivals import arrivals

_TICKS_PER_S = 1000


class PlannedRequest(NamedTuple):
    # From the start of the load.
    at_s: float
    prompt: int
    output: int
    dp_rank: int | None
    # The client closes the stream after this many tokens.
    cancel_after: int | None


def planned_requests(scenario: Scenario) -> Iterator[PlannedRequest]:
    """In order of time, up to the end of `workload.duration`."""
    spec, duration_s = scenario.workload.requests, scenario.workload.duration
    assert spec is not None and duration_s is not None
    random = Random(f"{scenario.seed}/cancel")
    dp_ranks: Iterator[int | None] = itertools.cycle(spec.dp_ranks or [None])
    for request in arrivals(_in_ticks(scenario)):
        at_s = request.arrival / _TICKS_PER_S
        if at_s >= duration_s:
            return
        is_cancelled = random.random() < (spec.cancel or 0.0)
        cancel_after = random.randrange(request.output) if is_cancelled else None
        at_s = min(duration_s, _after_the_quiet(at_s, spec.quiet))
        yield PlannedRequest(at_s, request.prompt, request.output, next(dp_ranks), cancel_after)


def trace_left_out(scenario: Scenario) -> int:
    """How many of a trace's requests come after the end of the load."""
    spec, end_ms = scenario.workload.requests, 1000 * (scenario.workload.duration or 0)
    rows = spec.trace.requests()[: spec.count] if spec and spec.trace else []
    return sum(time_ms >= end_ms for time_ms, _, _ in rows)


def _in_ticks(scenario: Scenario) -> Scenario:
    """The synthetic ranks' arrivals count steps. With steps of a millisecond, they serve here."""
    spec = scenario.workload.requests
    assert spec is not None
    burst = spec.burst
    if burst is not None and burst.every is not None:
        burst = burst.model_copy(update={"every": burst.every * _TICKS_PER_S})
    scaled = {"rate": spec.poisson_rate / _TICKS_PER_S, "step_time": 1 / _TICKS_PER_S}
    requests = spec.model_copy(update={**scaled, "burst": burst})
    workload = scenario.workload.model_copy(update={"requests": requests})
    return scenario.model_copy(update={"workload": workload})


def _after_the_quiet(at_s: float, quiet: Quiet | None) -> float:
    if quiet is None:
        return at_s
    period, into_s = divmod(at_s, quiet.every)
    return at_s if into_s < quiet.every - quiet.duration else (period + 1) * quiet.every

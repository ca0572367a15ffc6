"""Feeds the scenario's requests to the load process, a little ahead of their times."""

from stress.runner.server.requests import Request, Role, random_prompt
from stress.runner.server.watch import Watch
from stress.scenario.schema import Scenario
from stress.traffic.server_load import planned_requests

# Longer than anything else that the driver waits for in one go.
_AHEAD_S = 8.0
# Making a request's body takes the driver's time, and its other duties must not wait for long.
_MOST_TOKENS_AT_ONCE = 2**20
_LEAD_S = 0.2


class Load:
    def __init__(self, scenario: Scenario, watch: Watch) -> None:
        self._seed, self._watch = scenario.seed, watch
        self._duration_s = scenario.workload.duration or 0.0
        self._plan = enumerate(planned_requests(scenario))
        self._next = next(self._plan, None)
        first = self._take(0.0, _AHEAD_S)
        self.began_s = watch.record.now_s() + _LEAD_S + len(first) * 1e-3
        for request in first:
            request.due_s += self.began_s
        watch.book.submit(first)

    @property
    def elapsed_s(self) -> float:
        return self._watch.record.now_s() - self.began_s

    @property
    def is_over(self) -> bool:
        return self._next is None and self.elapsed_s >= self._duration_s

    def feed(self) -> None:
        self._watch.book.submit(self._take(self.began_s, self.elapsed_s + _AHEAD_S))

    def _take(self, began_s: float, until_s: float) -> list[Request]:
        requests, tokens = [], 0
        while self._next and self._next[1].at_s <= until_s and tokens < _MOST_TOKENS_AT_ONCE:
            (number, planned), self._next = self._next, next(self._plan, None)
            tokens += planned.prompt
            request = Request(
                role=Role.LOAD,
                prompt=random_prompt(planned.prompt, self._seed, 2, number),
                output=planned.output,
                due_s=began_s + planned.at_s,
                dp_rank=planned.dp_rank,
                cancel_after=planned.cancel_after,
            )
            requests.append(request)
        return requests

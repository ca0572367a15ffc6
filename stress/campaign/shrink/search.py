"""The search for a smaller scenario with the same failure. It is given a way to run one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import yaml

from stress.analysis.signature import Signature
from stress.analysis.trials import Trial
from stress.analysis.wording import counted, shape_of
from stress.campaign.settings import Data, frozen
from stress.campaign.shrink.moves import Move, Witnessed, moves_for
from stress.campaign.shrink.server_moves import server_moves
from stress.errors import BadInput
from stress.kinds import Outcome
from stress.limits import predict
from stress.scenario.loading import parse_scenario
from stress.scenario.schema import Scenario
from stress.traffic.server_load import planned_requests

# A failure that comes this many times in a row, in one step, is taken to come every time. Any
# other must come this many times in each smaller scenario, or luck would lead the search to one
# that hardly ever fails.
HITS = 3
# A candidate gets the runs in which the original would have failed this many times.
_EXPECTED_HITS = 5


@dataclass
class Attempts:
    """The runs of one scenario."""

    scenario: Scenario
    trials: list[Trial] = field(default_factory=list)
    hits: list[Trial] = field(default_factory=list)

    @property
    def runs(self) -> int:
        return sum(trial.counts for trial in self.trials)

    def witnessed(self, flaky: bool) -> Witnessed:
        steps = [trial.step for trial in self.hits if trial.step is not None]
        return Witnessed(self.scenario, max(steps, default=None), self.hits[-1].involved, flaky)


class Search:
    """Tries ever smaller scenarios. `run` may raise to end the search, and `path` stays valid."""

    def __init__(
        self,
        scenario: Scenario,
        wanted: Signature,
        most_runs: int,
        run: Callable[[Scenario, str], Trial],
    ) -> None:
        self._wanted, self._most_runs, self._run = wanted, most_runs, run
        self.original = Attempts(scenario)
        # Each has shown the failure, and is smaller than the one before.
        self.path: list[Attempts] = []
        # The moves whose last candidates ran without the failure.
        self.needed: list[str] = []
        self.flaky = False
        self._tried: dict[str, Attempts] = {}
        self._limits = {violation.limit for violation in predict(scenario)}

    def steps(self) -> Iterator[None]:
        """Pauses each time that `path` has changed."""
        self._measure(self.original, "as it is")
        hits = self.original.hits
        if not hits:
            return
        self.flaky = len(hits) < self.original.runs or len({hit.step for hit in hits}) > 1
        self.path.append(self.original)
        yield
        length, scenario = 0, self.original.scenario
        moves = server_moves(scenario.as_data()) if scenario.server else moves_for(scenario)
        # One cut can open the way for another that was refused before.
        while length < len(self.path):
            length, self.needed = len(self.path), []
            for name, move in moves.items():
                while self._advance(name, move):
                    yield
        while len(self.path) > 1 and not self._confirmed(self.path[-1]):
            self.path.pop()
            self.flaky, self.needed = True, []
            yield

    def _advance(self, name: str, move: Move) -> bool:
        best, is_needed = self.path[-1], False
        for data in move(best.witnessed(self.flaky)):
            scenario = self._valid(data)
            if scenario is None or scenario.as_data() == best.scenario.as_data():
                continue
            key = frozen(scenario.as_data())
            if key not in self._tried:
                attempts = self._tried[key] = Attempts(scenario)
                if self._holds(attempts, f"{name}: {size_in_words(scenario)}"):
                    self.path.append(attempts)
                    return True
            is_needed |= self._tried[key].runs > 0
        if is_needed:
            self.needed.append(name)
        return False

    def _holds(self, candidate: Attempts, note: str) -> bool:
        hits = runs = 1
        if self.flaky:
            hits = len(self.original.hits)
            runs = min(self._most_runs, math.ceil(_EXPECTED_HITS * self.original.runs / hits))
        while 0 < hits - len(candidate.hits) <= runs - len(candidate.trials):
            if not self._once(candidate, note):
                break
        return len(candidate.hits) == hits

    def _measure(self, attempts: Attempts, note: str) -> None:
        while len(attempts.hits) < HITS and len(attempts.trials) < self._most_runs:
            if not self._once(attempts, note):
                break

    def _confirmed(self, best: Attempts) -> bool:
        """Check the scenario on fresh runs, because it was chosen for its earlier failures."""
        again = Attempts(best.scenario)
        self._measure(again, "confirming")
        if again.hits:
            best.trials, best.hits = again.trials, again.hits
            self.flaky |= len(again.hits) < again.runs
        return bool(again.hits)

    def _once(self, attempts: Attempts, note: str) -> bool:
        """False if the scenario cannot start here."""
        trial = self._run(attempts.scenario, note)
        attempts.trials.append(trial)
        if trial.shows(self._wanted):
            attempts.hits.append(trial)
        return trial.outcome != Outcome.NOT_STARTED

    def _valid(self, data: Data) -> Scenario | None:
        """None if it is invalid or crosses a new limit, which could cause a similar failure."""
        try:
            scenario = parse_scenario(yaml.safe_dump(data), "a smaller scenario")
        except BadInput:
            return None
        return scenario if {one.limit for one in predict(scenario)} <= self._limits else None


def size_of(scenario: Scenario) -> Data:
    topology, workload = scenario.topology, scenario.workload
    if scenario.server is not None:
        requests = list(planned_requests(scenario))
        return {
            "nodes": topology.nodes,
            "ranks": topology.ranks if scenario.knows_ranks else None,
            "steps": None,
            "layers": None,
            "tokens": max((request.prompt for request in requests), default=0),
            "faults": len(scenario.faults),
            "requests": len(requests),
        }
    return {
        "nodes": topology.nodes,
        "ranks": topology.ranks,
        "steps": workload.steps,
        "layers": scenario.model.layers,
        "tokens": max(scenario.tokens),
        "faults": len(scenario.faults),
    }


def size_in_words(scenario: Scenario) -> str:
    size = size_of(scenario)
    if scenario.server is not None:
        load = f"{counted(size['requests'], 'request')} in {scenario.workload.duration:g} s"
        prompts = f"prompts of up to {counted(size['tokens'], 'token')}"
        return f"{load}, {prompts}, {counted(size['faults'], 'fault')}"
    steps = counted(size["steps"], "step") if size["steps"] else f"{scenario.workload.duration:g} s"
    rest = (counted(size[f"{noun}s"], noun) for noun in ("layer", "token", "fault"))
    return ", ".join([shape_of(size["nodes"], size["ranks"]), steps, *rest])

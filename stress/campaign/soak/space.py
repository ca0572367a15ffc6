"""Draws a campaign's trials. They follow from its seed alone, whatever earlier trials showed."""

import copy
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

from pydantic import ValidationError

from stress.analysis.coverage import load_left_out
from stress.campaign.soak import faults as soak_faults
from stress.campaign.soak.axes import BATCHES, CASE, FAULT, Cell, Dimension, batch_sizes, dimensions
from stress.campaign.soak.coverage import Tried, Value
from stress.errors import BadInput
from stress.fields.problems import FieldError
from stress.kinds import FailureKind
from stress.limits import violations
from stress.scenario.campaign import NO_FAULT, FaultDraw
from stress.scenario.campaign_loading import Written
from stress.scenario.document import Document, dotted
from stress.scenario.explain import explain
from stress.scenario.loading import without_nulls
from stress.scenario.overrides import apply_override
from stress.scenario.schema import Scenario
from stress.traffic.server_load import planned_requests

# Early attempts at a draw prefer untried values and pairs. Those may not go together, so later
# attempts prefer them less.
_UNTRIED_FIRST, _LEANING, _ATTEMPTS = 10, 30, 150
_PULL_OF_A_NEW_PAIR = 2.0
_KERNEL_ERRORS = (FailureKind.LAUNCH_FAILURE, FailureKind.ILLEGAL_ADDRESS)


@dataclass(frozen=True)
class PlannedTrial:
    scenario: Scenario
    # None for the reference trial: the base scenario, which is the same each time.
    cell: Cell | None = None

    @property
    def lethal(self) -> bool:
        return self.scenario.expect.a_failure

    @property
    def hollow(self) -> bool:
        """Whether it has no token, or is meant to end before its first step is done."""
        if self.scenario.server is not None:
            return False
        early = self.lethal and not any(fault.step for fault in self.scenario.faults)
        return early or not any(self.scenario.tokens)


class Invalid(Exception):
    """These values do not make a valid scenario, or it crosses a limit of its back end."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.key = key


class Space:
    def __init__(self, written: Written) -> None:
        """Raises `BadInput`."""
        self.written = written
        self.name, self.seed = written.campaign.name, written.campaign.seed
        self.soak = soak = written.campaign.soak
        try:
            self.dimensions = dimensions(soak)
            for name, draw in soak.faults.items():
                soak_faults.check_draw(name, draw)
        except FieldError as error:
            raise BadInput(written.problem(error.path, str(error))) from None
        self._lethal = {n for n, draw in soak.faults.items() if soak_faults.is_lethal(n, draw)}
        self.reference = PlannedTrial(_filled(Document("", copy.deepcopy(written.base)), {}))

    def draw(self, index: int, drawn: Tried, healthy: bool) -> PlannedTrial:
        """With `healthy`, it has rows and no lethal fault, to show that the last was contained."""
        random = Random(f"{self.seed}/{index}")
        for attempt in range(_ATTEMPTS):
            try:
                trial = self._build(self._cell(random, drawn, attempt, healthy), random)
            except Invalid:
                continue
            if not (healthy and trial.hollow):
                return trial
        # It counts for no value, so a campaign that is too narrow to draw from cannot pass by it.
        return PlannedTrial(self.reference.scenario, {})

    def examples(self) -> Iterator[tuple[Dimension, str, PlannedTrial | Invalid]]:
        """For each value a valid trial that has it, or else the most common obstacle."""
        random, found = Random("examples"), dict[Value, PlannedTrial]()
        for dimension in self.dimensions:
            for name in dimension.choices:
                value = (dimension.name, name)
                example = found.get(value) or self.example(random, dimension, name)
                if isinstance(example, PlannedTrial):
                    found |= dict.fromkeys((example.cell or {}).items(), example)
                yield dimension, name, example

    def example(
        self, random: Random, dimension: Dimension | None = None, name: str = ""
    ) -> PlannedTrial | Invalid:
        obstacles: list[Invalid] = []
        for _ in range(_ATTEMPTS):
            forced = {} if dimension is None else {dimension.name: name}
            if dimension and dimension.name != CASE and None not in dimension.cases:
                forced[CASE] = random.choice(sorted(map(str, dimension.cases)))
            try:
                trial = self._build(self._cell(random, Tried(), _LEANING, False, forced), random)
                if forced.items() <= (trial.cell or {}).items():
                    return trial
            except Invalid as obstacle:
                obstacles.append(obstacle)
        if not obstacles:
            return Invalid("workload.requests", "they decide each batch")
        ((key, _),) = Counter(obstacle.key for obstacle in obstacles).most_common(1)
        return next(obstacle for obstacle in obstacles if obstacle.key == key)

    def _cell(
        self, random: Random, drawn: Tried, attempt: int, healthy: bool, forced: Cell | None = None
    ) -> Cell:
        cell = dict(forced or {})
        # The case comes first, since it says which axes there are. The rest are shuffled, since
        # an axis that is drawn late can favour the most untried pairs.
        for one in sorted(self.dimensions, key=lambda one: (one.name != CASE, random.random())):
            if one.name in cell or not (one.name == CASE or cell.get(CASE) in one.cases):
                continue
            names = [
                n for n in one.choices if not (healthy and one.name == FAULT and n in self._lethal)
            ]
            if attempt < _UNTRIED_FIRST:
                names = [name for name in names if not drawn.values[one.name, name]] or names
            pull = _PULL_OF_A_NEW_PAIR * (attempt < _LEANING)
            weights = [
                one.choices[name].weight * (1 + pull * drawn.new_pairs((one.name, name), cell))
                for name in names
            ]
            if names:
                (cell[one.name],) = random.choices(names, weights)
        return cell

    def _build(self, cell: Cell, random: Random) -> PlannedTrial:
        document = Document("", copy.deepcopy(self.written.base))
        document.root["seed"] = random.randrange(2**31)
        settings = dict(self.soak.cases[cell[CASE]].set) if CASE in cell else {}
        for one in self.dimensions:
            if one.key is not None and one.name in cell:
                settings[one.key] = one.choices[cell[one.name]].make(random)
        scenario = _filled(document, settings)
        if scenario.workload.requests is not None:
            cell.pop(BATCHES, None)
        if BATCHES in cell:
            sizes = batch_sizes(cell[BATCHES], scenario.topology.ranks, scenario.capacity, random)
            batches = {"tokens_per_rank": sizes, "max_tokens_per_rank": scenario.capacity}
            scenario = _changed(document, {f"workload.{k}": v for k, v in batches.items()})
        if settings := self._fault_settings(cell.get(FAULT, NO_FAULT), scenario, random):
            scenario = _changed(document, settings)
        for violation in violations(scenario):
            # A fault that goes over the capacity is meant to.
            if not violation.is_of_a_fault:
                raise Invalid(violation.field, violation.message)
        if scenario.server is not None:
            if next(planned_requests(scenario), None) is None:
                raise Invalid("workload.requests", "no request arrives within workload.duration")
        elif left_out := load_left_out(scenario, scenario.workload.steps or 2**16):
            raise Invalid("workload.steps", left_out)
        elif scenario.workload.rebalance and (obstacle := _why_no_expert_would_move(scenario)):
            raise Invalid("workload.rebalance", obstacle)
        return PlannedTrial(scenario, cell)

    def _fault_settings(self, name: str, scenario: Scenario, random: Random) -> dict[str, Any]:
        try:
            draw = self.soak.faults.get(name, FaultDraw())
            settings = soak_faults.with_fault(name, draw, scenario, random) or {}
        except ValueError as error:
            raise Invalid(dotted(getattr(error, "path", ("faults",))), str(error)) from None
        failure = settings.get("expect", {}).get("failure")
        if failure == FailureKind.STALL and self.soak.stall_deadline is not None:
            settings["deadlines.step"] = self.soak.stall_deadline
        if (
            failure in _KERNEL_ERRORS
            and scenario.server is None
            and scenario.workload.requests is not None
        ):
            # It is known which kernel faulted.
            settings["workload.compute.rerun"] = False
        return settings


def _why_no_expert_would_move(scenario: Scenario) -> str | None:
    """A trial whose rebalances move nothing is inconclusive, however sound the library is."""
    if scenario.topology.ranks == 1:
        return "one rank has no other to move an expert to"
    return None if any(scenario.tokens) else "with no tokens there is no load to balance"


def _filled(document: Document, settings: dict[str, Any]) -> Scenario:
    """With a capacity and no batch size, batches are full: the default size may not even fit."""
    scenario = _changed(document, settings)
    workload = scenario.workload
    is_sized = document.root.get("workload", {}).get("tokens_per_rank") is not None
    if is_sized or workload.requests is not None or workload.max_tokens_per_rank is None:
        return scenario
    return _changed(document, {"workload.tokens_per_rank": scenario.capacity})


def _changed(document: Document, settings: dict[str, Any]) -> Scenario:
    try:
        for key, value in settings.items():
            as_typed = key.startswith("env.") and isinstance(value, str)
            text = value if as_typed else json.dumps(value, ensure_ascii=False)
            apply_override(document, f"{key}={text}")
        return Scenario.model_validate(without_nulls(document.root))
    except BadInput as error:
        raise Invalid("", str(error).removeprefix("--set ")) from None
    except ValidationError as error:
        path, message = next(explain(Scenario, error))
        raise Invalid(dotted(path), message) from None

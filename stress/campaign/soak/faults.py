"""Places a drawn fault in a trial, and works out what must then happen."""

import itertools
from functools import partial
from random import Random
from typing import Any

from pydantic import ValidationError

from stress.campaign.soak.axes import from_range
from stress.errors import suggest
from stress.faults.base import Effect, Fault, TrialDraw
from stress.faults.registry import fault_kinds
from stress.fields.problems import FieldError
from stress.fields.steps import START_PHASES
from stress.fields.units import parse_count, parse_seconds
from stress.scenario.campaign import NO_FAULT, Axis, FaultDraw
from stress.scenario.explain import explain
from stress.scenario.schema import Scenario
from stress.scenario.workload import MAX_STEPS
from stress.traffic.plan import Plan

# TCP's back-off can double an outage, and the step itself takes time too.
_SHORT_SHARE = 1 / 3
# A trial that is given a duration is taken to reach this many.
_STEPS_OF_A_TIMED_TRIAL = 4
_MOST_REPEATS = 8
# With requests, the plan is walked as far as the fault.
_LONGEST_WALK = 4096


def check_draw(name: str, draw: FaultDraw) -> None:
    """Raises `FieldError` unless an expectation follows from this fault, or is given."""
    kind, keys, path = draw.kind or name, draw.model_extra or {}, ("soak", "faults", name)
    drawable = {name: fault for name, fault in fault_kinds().items() if fault.can_be_drawn}
    if kind != NO_FAULT and kind not in drawable:
        hint = suggest(kind, [NO_FAULT, *drawable])
        raise FieldError(path, f"'{kind:.60}' is not a fault that a soak can draw. {hint}")
    own = drawable[kind].model_fields if kind in drawable else {}
    for key in (key for key in keys if key not in own):
        raise FieldError(
            (*path, key), f"unknown key. {suggest(key, [*own, *FaultDraw.model_fields])}"
        )
    for key in (key for key, value in keys.items() if isinstance(value, dict)):
        try:
            Axis.model_validate(keys[key])
        except ValidationError as error:
            raise FieldError((*path, key), next(explain(Axis, error))[1]) from None
    effect = drawable[kind].effect if kind in drawable else Effect.LOAD
    may_be_short = effect is Effect.SLOWING and "duration" in own
    if not (
        effect in (Effect.LETHAL, Effect.LOAD)
        or (may_be_short and "duration" in keys)
        or draw.expect
    ):
        needs = "a duration, or expect" if may_be_short else "expect"
        raise FieldError(path, f"what {kind} does to a run is open: give it {needs}")


def is_lethal(name: str, draw: FaultDraw) -> bool:
    if draw.expect is not None:
        return draw.expect.a_failure
    fault = fault_kinds().get(draw.kind or name, Fault)
    return fault.effect is Effect.LETHAL and "duration" not in (draw.model_extra or {})


def with_fault(
    name: str, draw: FaultDraw, scenario: Scenario, random: Random
) -> dict[str, Any] | None:
    """The trial's `faults` and `expect`. Raises `FieldError` if the fault does not fit it."""
    kind = draw.kind or name
    if kind == NO_FAULT:
        return None
    given = {
        key: from_range(Axis.model_validate(value), random) if isinstance(value, dict) else value
        for key, value in (draw.model_extra or {}).items()
    }
    trial = TrialDraw(
        kind, scenario, given, random, partial(_below, random), partial(_tokens_in, scenario)
    )
    fault = {"kind": kind, **_place(fault_kinds()[kind], trial), **given}
    if draw.expect is not None:
        return {"faults": [fault], "expect": draw.expect.model_dump(mode="json", exclude_none=True)}
    if is_lethal(name, draw):
        return {"faults": [fault], "expect": fault_kinds()[kind].expectation(fault)}
    longest_s = scenario.deadlines.step_s * _SHORT_SHARE
    if "duration" in fault and _longest_s((draw.model_extra or {})["duration"]) > longest_s:
        raise FieldError(
            ("faults", "duration"),
            f"a short fault lasts at most a third of deadlines.step, {longest_s:.3g} s. "
            "For a lethal one, leave the duration out",
        )
    return {"faults": [fault]}


def _longest_s(duration: Any) -> float:
    """The longest that may be drawn. Redrawing a long one would quietly cut the range short."""
    axis = Axis.model_validate(duration if isinstance(duration, dict) else [duration])
    return max(map(parse_seconds, axis.values or [axis.max]))


def _place(fault: type[Fault], trial: TrialDraw) -> dict[str, Any]:
    """Draws when the fault fires. The fault itself then draws where."""
    scenario, given, below = trial.scenario, trial.given, trial.below
    if scenario.server is not None:
        # The load is under way by then, and goes on for long enough to show what follows.
        at_s = trial.random.uniform(0.1, 0.6) * (scenario.workload.duration or 0.0)
        return {"at": round(at_s, 2), **fault.draw_on_server(trial)}
    phase = str(given.get("phase") or trial.random.choice(fault.draw_phases(trial))).lower()
    place: dict[str, Any] = {"phase": phase}
    steps = scenario.workload.steps or _STEPS_OF_A_TIMED_TRIAL
    steps = min(steps, _LONGEST_WALK) if scenario.workload.requests else steps
    if phase not in START_PHASES:
        place["step"] = parse_count(given.get("step", below(steps)))
        if not 0 <= place["step"] < (scenario.workload.steps or MAX_STEPS):
            raise FieldError(("faults", "step"), "the trial has no such step")
        if fault.draws_layer(phase):
            place["layer"] = below(scenario.model.layers)
        if "until_step" in fault.model_fields:
            place["until_step"] = place["step"] + below(
                min(_MOST_REPEATS, max(1, steps - place["step"]))
            )
    return place | fault.draw_target(trial, place)


def _below(random: Random, count: int) -> int:
    return int(from_range(Axis(min=0, max=count - 1), random))


def _tokens_in(scenario: Scenario, step: int) -> list[int]:
    if scenario.workload.requests is None:
        return scenario.tokens
    plan = Plan(scenario)
    return plan.rank_tokens(next(itertools.islice(plan, step, None)))

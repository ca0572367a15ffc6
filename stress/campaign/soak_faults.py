"""Places a drawn fault in a trial, and works out what must then happen."""

import itertools
from random import Random
from typing import Any, get_args

from pydantic import ValidationError

from stress.campaign.soak_axes import from_range
from stress.errors import suggest
from stress.kinds import FailureKind, Phase
from stress.scenario.campaign import NO_FAULT, Axis, FaultDraw
from stress.scenario.cluster_faults import AnyClusterFault, ClusterFault, NetworkFault
from stress.scenario.explain import explain
from stress.scenario.problems import FieldError
from stress.scenario.rank_faults import (
    ROUND_PHASES,
    START_PHASES,
    STEP_PHASES,
    AnyRankFault,
    RankFault,
)
from stress.scenario.rdma import AnyRdmaFault, RdmaFault
from stress.scenario.schema import MAX_STEPS, Scenario
from stress.scenario.units import parse_count, parse_seconds
from stress.traffic.plan import Plan

_CLASSES: dict[str, Any] = {
    get_args(fault.model_fields["kind"].annotation)[0]: fault
    for fault in (*get_args(AnyRankFault), *get_args(AnyClusterFault), *get_args(AnyRdmaFault))
}
# What each does to a run if it has no `duration`. A killed node shows in more than one way.
_LETHAL: dict[str, FailureKind | None] = {
    "kill": FailureKind.PROCESS_DIED,
    "freeze": FailureKind.STALL,
    "hang": FailureKind.STALL,
    "skip": FailureKind.DP_BATCH_MISMATCH,
    "corrupt": FailureKind.WRONG_RESULT,
    "trap": FailureKind.LAUNCH_FAILURE,
    "illegal_address": FailureKind.ILLEGAL_ADDRESS,
    "capture_violation": FailureKind.GRAPH_CAPTURE,
    "tma_descriptor": FailureKind.TMA_DESCRIPTOR,
    "over_capacity": FailureKind.EP_ASSERTION,
    "kill_node": None,
    "freeze_node": FailureKind.STALL,
    "partition": FailureKind.STALL,
    "command": FailureKind.STALL,
    "rdma_stall": FailureKind.STALL,
}
# A request that is lost or altered may do anything or nothing, however short the fault is.
_OPEN = ("rdma_drop", "rdma_corrupt")
_LOADS = (NO_FAULT, "long_context")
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
    if kind != NO_FAULT and kind not in _CLASSES:
        hint = suggest(kind, [NO_FAULT, *_CLASSES])
        raise FieldError(path, f"'{kind:.60}' is not a fault that a soak can draw. {hint}")
    own = _CLASSES[kind].model_fields if kind in _CLASSES else {}
    for key in (key for key in keys if key not in own):
        raise FieldError(
            (*path, key), f"unknown key. {suggest(key, [*own, *FaultDraw.model_fields])}"
        )
    for key in (key for key, value in keys.items() if isinstance(value, dict)):
        try:
            Axis.model_validate(keys[key])
        except ValidationError as error:
            raise FieldError((*path, key), next(explain(Axis, error))[1]) from None
    is_short = "duration" in keys and kind not in _OPEN
    if not (kind in _LETHAL or kind in _LOADS or is_short or draw.expect):
        needs = "a duration, or expect" if "duration" in own and kind not in _OPEN else "expect"
        raise FieldError(path, f"what {kind} does to a run is open: give it {needs}")


def is_lethal(name: str, draw: FaultDraw) -> bool:
    if draw.expect is not None:
        return draw.expect.a_failure
    return (draw.kind or name) in _LETHAL and "duration" not in (draw.model_extra or {})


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
    fault = {"kind": kind, **_place(kind, given, scenario, random), **given}
    if draw.expect is not None:
        return {"faults": [fault], "expect": draw.expect.model_dump(mode="json", exclude_none=True)}
    if is_lethal(name, draw):
        return {"faults": [fault], "expect": _expectation(fault)}
    longest_s = scenario.deadlines.step * _SHORT_SHARE
    if "duration" in fault and _longest_s((draw.model_extra or {})["duration"]) > longest_s:
        raise FieldError(
            ("faults", "duration"),
            f"a short fault lasts at most a third of deadlines.step, {longest_s:.3g} s. "
            "For a lethal one, leave the duration out",
        )
    return {"faults": [fault]}


def _longest_s(duration: Any) -> float:
    """Of all that may be drawn. Drawing again would quietly cut the range short."""
    axis = Axis.model_validate(duration if isinstance(duration, dict) else [duration])
    return max(map(parse_seconds, axis.values or [axis.max]))


def _place(kind: str, given: dict[str, Any], scenario: Scenario, random: Random) -> dict[str, Any]:
    fault, topology = _CLASSES[kind], scenario.topology

    def below(count: int) -> int:
        return int(from_range(Axis(min=0, max=count - 1), random))

    phase = str(given.get("phase") or random.choice(_phases(kind, given, scenario))).lower()
    place: dict[str, Any] = {"phase": phase}
    steps = scenario.workload.steps or _STEPS_OF_A_TIMED_TRIAL
    steps = min(steps, _LONGEST_WALK) if scenario.workload.requests else steps
    if phase not in START_PHASES:
        place["step"] = parse_count(given.get("step", below(steps)))
        if not 0 <= place["step"] < (scenario.workload.steps or MAX_STEPS):
            raise FieldError(("faults", "step"), "the trial has no such step")
        if phase != Phase.SYNC and kind != "long_context":
            place["layer"] = below(scenario.model.layers)
        if "until_step" in fault.model_fields:
            place["until_step"] = place["step"] + below(
                min(_MOST_REPEATS, max(1, steps - place["step"]))
            )
    if kind == "corrupt":
        place["step"] = place.get("step", 0) - place.get("step", 0) % scenario.workload.check_every
        # Only a rank's own tokens are sure to be there.
        side = "sent" if phase == Phase.DISPATCH else "received"
        return place | {"side": side, "rank": _rank_with_tokens(scenario, place["step"], random)}
    if issubclass(fault, RankFault):
        return place | {"rank": below(topology.ranks)}
    if issubclass(fault, RdmaFault):
        return place | _rdma_ends(given, scenario, random)
    if kind == "command" or given.keys() & {"node", "link"}:
        return place
    if topology.nodes < 2:
        raise FieldError(("faults",), f"{kind} needs a second node, to tell which one it was")
    if issubclass(fault, NetworkFault) and random.random() < 0.5:
        return place | {"link": random.sample(range(topology.nodes), 2)}
    return place | {"node": below(topology.nodes)}


def _rdma_ends(given: dict[str, Any], scenario: Scenario, random: Random) -> dict[str, int]:
    if not scenario.topology.has_soft_nic:
        raise FieldError(("faults",), "an RDMA fault needs topology.rdma: soft")
    # Whoever a rank sends to sends to it too.
    ends = ("to_rank", "from_rank") if "to_rank" in given else ("from_rank", "to_rank")
    one = parse_count(given.get(ends[0], random.randrange(scenario.topology.ranks)))
    return dict(zip(ends, (one, random.choice(scenario.rdma_peers(one))), strict=True))


def _phases(kind: str, given: dict[str, Any], scenario: Scenario) -> list[Phase]:
    fault = _CLASSES[kind]
    if issubclass(fault, ClusterFault):
        # Every rank sends its counts in dispatch, and a combine may have nothing to send.
        return [Phase.DISPATCH] if kind != "kill_node" else list(ROUND_PHASES)
    there = [*(STEP_PHASES if scenario.workload.requests else ROUND_PHASES)]
    # A stall there would take the long deadlines that compilers need.
    if kind == "kill" and not given.keys() & {"step", "layer"}:
        there += [Phase.INIT, Phase.WARMUP]
    return [phase for phase in fault.phases if phase in there] or list(fault.phases)


def _rank_with_tokens(scenario: Scenario, step: int, random: Random) -> int:
    tokens = scenario.tokens
    if scenario.workload.requests is not None:
        plan = Plan(scenario)
        tokens = plan.rank_tokens(next(itertools.islice(plan, step, None)))
    if not any(tokens):
        raise FieldError(("faults",), "no rank has a row to corrupt")
    return random.choice([rank for rank, count in enumerate(tokens) if count])


def _expectation(fault: dict[str, Any]) -> dict[str, Any]:
    """With the step, so that a failure of the same kind that comes earlier does not pass for it."""
    kind, failure = fault["kind"], _LETHAL[fault["kind"]]
    expect: dict[str, Any] = {} if failure is None else {"failure": failure.value}
    if kind in ("kill_node", "freeze_node"):
        return expect | {"culprit": {"node": fault.get("node")}}
    if "rank" in fault:
        expect["step"] = fault.get("step")
        # A row that changed on its way in has more than one suspect.
        if fault.get("side") != "received":
            expect["culprit"] = {"rank": fault["rank"]}
    return expect

"""What "simpler" means: each move offers smaller scenarios, the boldest first.

No move undoes another, so shrinking ends. An offer need not be valid: those are passed over.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from stress.campaign.settings import Data
from stress.campaign.shrink.ranks import fewer_ranks
from stress.scenario.neighbours import Idle, Periodic, Rebalance, SideTraffic
from stress.scenario.rdma_schedule import MAX_HOLDS
from stress.scenario.schema import Scenario
from stress.softnic.holds import holds_of
from stress.traffic.plan import Plan

# Walking the plan further than this would take too long.
_MAX_PLANNED_STEPS = 20_000
_SMALL_HIDDEN = 128
_FEW_BYTES, _SHORT_GAP_S = 1024, 0.01
_LATEST_HOLDS, _SINGLE_HOLDS = 6, 3
_PLAIN: dict[str, Any] = {
    "workload.routing": {"kind": "uniform", "group_limited": False},
    "workload.overlap": "none",
    "workload.cuda_graph": False,
    "workload.check_every": 1,
    "route": "direct",
    "model.dtype": "bf16",
    "model.redundant_experts": 0,
    "guard_pages": False,
}


@dataclass(frozen=True)
class Witnessed:
    """A scenario that fails, and where it was seen to."""

    scenario: Scenario
    # The latest step in which it failed. None before the first.
    step: int | None
    # The ranks that the failure names.
    ranks: tuple[int, ...] = ()
    flaky: bool = False

    @property
    def data(self) -> Data:
        return self.scenario.as_data()


Move = Callable[[Witnessed], Iterator[Data]]


def moves_for(scenario: Scenario) -> dict[str, Move]:
    """By what they change. Those that make every later run cheaper come first."""
    moves: dict[str, Move] = {
        "faults": fewer_faults,
        "rdma_schedule": _fewer_holds,
        **{
            f"workload.{key}": partial(_simpler_neighbour, key, simpler)
            for key, simpler in _NEIGHBOURS.items()
            if getattr(scenario.workload, key) is not None
        },
        "steps": _fewer_steps,
        "requests": _no_requests,
        "ranks": lambda seen: fewer_ranks(seen.data, seen.ranks),
        "layers": _fewer_layers,
        "tokens": _fewer_tokens,
        "model.hidden": _narrower,
    }
    moves |= {key: partial(_plain, key) for key in _PLAIN}
    data = scenario.as_data()
    return moves | unset_moves(data, "backend_options") | unset_moves(data, "env")


def unset_moves(data: Data, section: str) -> dict[str, Move]:
    return {f"{section}.{key}": partial(_unset, section, key) for key in data[section]}


def _smaller(count: int) -> list[int]:
    return sorted({n for n in (1, 2, count // 2, count * 3 // 4) if 0 < n < count})


def changed(data: Data, changes: Data) -> Data:
    """By dotted key. None leaves the key out."""
    result = copy.deepcopy(data)
    for key, value in changes.items():
        *sections, leaf = key.split(".")
        parent = result
        for section in sections:
            parent = parent[section]
        parent[leaf] = value
    return result


def fewer_faults(seen: Witnessed) -> Iterator[Data]:
    data = seen.data
    for faults in _without_a_part(data["faults"]):
        yield changed(data, {"faults": faults})


def _without_a_part(items: list[Any]) -> Iterator[list[Any]]:
    """Without all of them, then without each half, each quarter, and so on."""
    size = len(items)
    while size:
        for start in range(0, len(items), size):
            yield items[:start] + items[start + size :]
        size //= 2


def _fewer_holds(seen: Witnessed) -> Iterator[Data]:
    """A drawn schedule is spelled out first, since every other cut would draw it anew."""
    scenario, data = seen.scenario, seen.data
    if scenario.rdma_schedule == "prompt":
        return
    yield changed(data, {"rdma_schedule": "prompt"})
    begun = itertools.takewhile(lambda hold: hold.step <= (seen.step or 0), holds_of(scenario))
    holds = [hold.model_dump(mode="json", exclude_none=True) for hold in deque(begun, MAX_HOLDS)]
    # What is left over from an earlier call does the harm, so one long hold often suffices.
    latest = sorted(holds[-_LATEST_HOLDS:], key=lambda hold: (-hold["calls"], -hold["step"]))
    offers = [*([hold] for hold in latest[:_SINGLE_HOLDS]), holds[-_LATEST_HOLDS:], holds]
    if isinstance(scenario.rdma_schedule, list):
        offers[-1:] = [*_without_a_part(holds), holds]
    for offer in filter(None, offers):
        yield changed(data, {"rdma_schedule": offer})


def _fewer_steps(seen: Witnessed) -> Iterator[Data]:
    data, needed = seen.data, (seen.step or 0) + 1
    steps = seen.scenario.workload.steps or needed + 1
    last_fault = max((fault.step for fault in seen.scenario.faults), default=0)
    counts = [needed, *_smaller(steps)]
    if seen.flaky:
        # Each offer costs many runs, and a small cut only makes the failure rarer.
        is_bold = seen.scenario.workload.steps is None or needed <= steps // 2
        counts = [needed] if is_bold else [max(1, steps // 2)]
    for count in dict.fromkeys(counts):
        if count < steps:
            # Faults move with the end, so that what they provoke has as long to show.
            shift = max(0, max(needed, last_fault + 1) - count)
            changes = _moved(data, partial(_earlier, shift=shift, steps=count))
            yield changed(data, {"workload.steps": count, "workload.duration": None, **changes})


def _moved(data: Data, move: Callable[[Data], Data]) -> Data:
    """The faults and the holds, each in its new place."""
    keys = [key for key in ("faults", "rdma_schedule") if isinstance(data[key], list)]
    return {key: [move(one) for one in data[key]] for key in keys}


def _earlier(fault: Data, shift: int, steps: int) -> Data:
    keys = [key for key in ("step", "until_step") if key in fault]
    return fault | {key: min(max(0, fault[key] - shift), steps - 1) for key in keys}


def _no_requests(seen: Witnessed) -> Iterator[Data]:
    """The batches of the step that failed, in every step, and with no attention."""
    scenario = seen.scenario
    if scenario.workload.requests is None:
        return
    batches = [[scenario.capacity] * scenario.topology.ranks]
    if seen.step is not None and seen.step < _MAX_PLANNED_STEPS:
        plan = Plan(scenario)
        batches.insert(0, plan.rank_tokens(next(itertools.islice(plan, seen.step, None))))
    fixed: Data = {f"workload.{key}": None for key in ("requests", "scheduler", "compute")}
    fixed |= {"guard_pages": False, "workload.max_tokens_per_rank": scenario.capacity}
    for tokens in batches:
        yield changed(seen.data, {**fixed, "workload.tokens_per_rank": tokens})


def _fewer_layers(seen: Witnessed) -> Iterator[Data]:
    data = seen.data
    for layers in _smaller(seen.scenario.model.layers):
        changes = _moved(data, partial(_within_layers, layers=layers))
        yield changed(data, {"model.layers": layers, **changes})


def _within_layers(fault: Data, layers: int) -> Data:
    return fault | {"layer": min(fault["layer"], layers - 1)} if "layer" in fault else fault


def _fewer_tokens(seen: Witnessed) -> Iterator[Data]:
    scenario, data = seen.scenario, seen.data
    if scenario.workload.requests is not None:
        yield from shorter_requests(data)
        return
    tokens, capacity = scenario.tokens, scenario.capacity

    def offer(batches: list[int], room: int | None) -> Data:
        each = batches[0] if len(set(batches)) == 1 else batches
        return changed(
            data, {"workload.tokens_per_rank": each, "workload.max_tokens_per_rank": room}
        )

    for room in _smaller(capacity):
        edges = [_same_edge(count, capacity, room) for count in tokens]
        yield offer(edges, scenario.workload.max_tokens_per_rank and room)
    for most in _smaller(max(tokens)):
        yield offer([min(n, most) for n in tokens], scenario.workload.max_tokens_per_rank)


def _same_edge(count: int, capacity: int, room: int) -> int:
    """In a smaller buffer, a batch stays empty, partly full, full or over, as bugs need."""
    if count >= capacity:
        return room + (count > capacity)
    return min(count, max(1, room - 1))


def shorter_requests(data: Data) -> Iterator[Data]:
    requests = data["workload"]["requests"]
    for key in ("prompt", "output"):
        for field in ("tokens", "median", "max"):
            for length in _smaller(requests[key].get(field, 0)):
                yield changed(data, {f"workload.requests.{key}.{field}": length})
    for size in _smaller(requests.get("burst", {}).get("size", 0)):
        yield changed(data, {"workload.requests.burst.size": size})


def _simpler_neighbour(
    key: str, simpler: Callable[[Any], Iterator[Data]], seen: Witnessed
) -> Iterator[Data]:
    """Without it, or else with some of its own keys changed."""
    if (section := getattr(seen.scenario.workload, key)) is not None:
        yield changed(seen.data, {f"workload.{key}": None})
        for changes in simpler(section):
            yield changed(seen.data, {f"workload.{key}.{k}": v for k, v in changes.items()})


def _less_side_traffic(side: SideTraffic) -> Iterator[Data]:
    for operations in _without_a_part([one.value for one in side.operations]):
        if operations:
            yield {"operations": operations}
    if len(side.when) > 1:
        yield from ({"when": [when.value]} for when in dict.fromkeys(side.when))
    yield from ({"size": size} for size in _fewer_bytes(side.size))


def _plainer_rebalance(rebalance: Rebalance) -> Iterator[Data]:
    if rebalance.mode != "blocking":
        yield {"mode": "blocking"}
    yield from _sooner(rebalance)
    yield from ({"expert_size": size} for size in _fewer_bytes(rebalance.expert_size))


def _shorter_gaps(idle: Idle) -> Iterator[Data]:
    yield from _sooner(idle)
    for duration_s in (_SHORT_GAP_S, idle.duration / 4):
        if _SHORT_GAP_S <= duration_s < idle.duration:
            yield {"duration": duration_s}


def _sooner(periodic: Periodic) -> Iterator[Data]:
    """So that fewer steps will do."""
    return ({"first_step": step} for step in _smaller(periodic.starts[0]))


def _fewer_bytes(size: int) -> list[int]:
    return [less for less in dict.fromkeys((_FEW_BYTES, size // 4)) if _FEW_BYTES <= less < size]


_NEIGHBOURS: dict[str, Callable[[Any], Iterator[Data]]] = {
    "idle": _shorter_gaps,
    "side_traffic": _less_side_traffic,
    "rebalance": _plainer_rebalance,
}


def _narrower(seen: Witnessed) -> Iterator[Data]:
    hidden = seen.scenario.model.hidden
    for narrower in (_SMALL_HIDDEN, hidden // 2):
        if _SMALL_HIDDEN <= narrower < hidden:
            yield changed(seen.data, {"model.hidden": narrower})


def _plain(key: str, seen: Witnessed) -> Iterator[Data]:
    yield changed(seen.data, {key: _PLAIN[key]})


def _unset(section: str, key: str, seen: Witnessed) -> Iterator[Data]:
    data = seen.data
    data[section].pop(key, None)
    yield data

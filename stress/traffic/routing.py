"""Draws the pool of top-k choices from which each token's is picked.

A token's choice is one row of its layer's table in the pool, picked by a hash of its identity.
So any rank, and any GPU kernel, can work out any other rank's routing with one look-up.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stress.scenario import routing
from stress.scenario.schema import Scenario
from stress.traffic.placement import first_map, to_physical

_MIN_POOL_ROWS = 4096
_ROWS_AT_ONCE = 512
# With `share: 1` the other experts are still chosen once a token has used up the hot ones.
_COLD = 1e-20


@dataclass(frozen=True)
class RoutingPool:
    # Int32 [T, P, K]: distinct physical experts. P is a power of two. T is 1 unless the layers
    # have loads of their own.
    tables: NDArray[np.int32]
    num_experts: int
    # After each `shift_every` steps, all choices move on by `shift_by` experts.
    shift_every: int = 1
    shift_by: int = 0
    # With `workload.rebalance`: the same choices as logical experts. The hot spot moves among
    # those, and `tables` is rewritten whenever it or the map does.
    logical: "RoutingPool | None" = None

    @property
    def experts(self) -> NDArray[np.int32]:
        """[T * P, K]: the rows of all tables."""
        return self.tables.reshape(-1, self.tables.shape[-1])

    def table_of(self, layer: int) -> int:
        return layer % len(self.tables)

    def shift(self, step: int) -> int:
        return step // self.shift_every * self.shift_by % self.num_experts


def draw_pool(scenario: Scenario) -> RoutingPool:
    model, spec = scenario.model, scenario.workload.routing
    rng = np.random.default_rng([scenario.seed, 1])
    tables = np.stack([_draw_table(scenario, one, rng) for one in _layer_weights(scenario, rng)])
    stride = model.num_experts // model.groups if spec.group_limited else scenario.experts_per_rank
    shifts = (spec.every, stride) if isinstance(spec, routing.MovingHotspot) else (1, 0)
    if scenario.workload.rebalance is None:
        return RoutingPool(tables, model.physical_experts, *shifts)
    logical = RoutingPool(tables, model.num_experts, *shifts)
    return RoutingPool(
        to_physical(tables, first_map(model)), model.physical_experts, logical=logical
    )


def _draw_table(
    scenario: Scenario, weights: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.int32]:
    model = scenario.model
    # Enough rows for each expert to be drawn 32 times or more, as far as memory allows.
    rows = max(_MIN_POOL_ROWS, 1 << (32 * model.num_experts // model.num_topk).bit_length())
    chunks = [_choose(scenario, weights, rng) for _ in range(min(rows, 2**14) // _ROWS_AT_ONCE)]
    redundant = model.redundant_experts if scenario.workload.rebalance is None else 0
    return _spread_over_replicas(np.concatenate(chunks), weights, redundant, rng)


def _layer_weights(scenario: Scenario, rng: np.random.Generator) -> list[NDArray[np.float64]]:
    spec = scenario.workload.routing
    if not isinstance(spec, routing.Recorded):
        return [_weights(scenario, rng)]
    layers = spec.layers[: scenario.model.layers]
    return [np.maximum(np.array(loads) / sum(loads), _COLD) for loads in layers]


def _weights(scenario: Scenario, rng: np.random.Generator) -> NDArray[np.float64]:
    spec, count = scenario.workload.routing, scenario.model.num_experts
    if isinstance(spec, routing.Uniform | routing.GroupLimited):
        return np.ones(count)
    if isinstance(spec, routing.Zipf):
        return np.maximum((rng.permutation(count) + 1.0) ** -spec.alpha, _COLD)
    assert not isinstance(spec, routing.Recorded)
    owner = np.arange(count) // scenario.experts_per_rank
    if isinstance(spec, routing.HotExperts):
        listed = spec.experts
        chosen = listed if isinstance(listed, list) else rng.permutation(count)[:listed]
        hot = np.isin(np.arange(count), chosen)
    elif isinstance(spec, routing.HotNode):
        hot = owner // scenario.topology.ranks_per_node == spec.node
    else:
        hot = owner == (spec.rank if isinstance(spec, routing.HotRank) else 0)
    cold_weight = max((1 - spec.share) / max(1, count - hot.sum()), _COLD)
    return np.where(hot, spec.share / max(1, hot.sum()), cold_weight)


def _choose(
    scenario: Scenario, weights: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.int32]:
    """A race of exponential clocks: its first K are a weighted draw without replacement."""
    model = scenario.model
    times = rng.standard_exponential((_ROWS_AT_ONCE, model.num_experts), np.float32) / weights
    if scenario.workload.routing.group_limited:
        grouped = times.reshape(_ROWS_AT_ONCE, model.groups, -1)
        order = grouped.min(axis=2).argsort(axis=1).argsort(axis=1)
        grouped[order >= model.topk_groups] = np.inf
    first = np.argpartition(times, model.num_topk - 1, axis=1)[:, : model.num_topk]
    # The order within a partition differs between CPUs, and every host must draw the same pool.
    first.sort(axis=1)
    order = np.take_along_axis(times, first, axis=1).argsort(axis=1, kind="stable")
    return np.take_along_axis(first, order, axis=1).astype(np.int32)


def _spread_over_replicas(
    experts: NDArray[np.int32],
    weights: NDArray[np.float64],
    redundant: int,
    rng: np.random.Generator,
) -> NDArray[np.int32]:
    """Each spare slot copies the expert with the most load per copy, and takes its share."""
    copies = [[expert] for expert in range(len(weights))]
    load = weights.copy()
    for slot in range(len(weights), len(weights) + redundant):
        busiest = int(load.argmax())
        copies[busiest].append(slot)
        load[busiest] = weights[busiest] / len(copies[busiest])
    for expert, slots in enumerate(copies):
        if len(slots) > 1:
            chosen = experts == expert
            experts[chosen] = rng.choice(slots, int(chosen.sum()))
    return experts

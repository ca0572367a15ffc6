"""The search, against failures that are functions of the scenario."""

import random

import pytest

from stress.analysis.signature import Signature
from stress.campaign.shrink.search import Search, size_of
from tests.campaign.made_up import STALE, STALL, trial
from tests.running import scenario

DELAYS = [{"kind": "delay", "rank": rank, "step": rank, "duration": "1ms"} for rank in (1, 4, 6)]
LARGE = {
    "topology": {"nodes": 4, "ranks_per_node": 2},
    "model": {"layers": 4},
    "workload": {"steps": 100, "tokens_per_rank": [9, 30, 7, 40, 12, 0, 33, 21]},
    "faults": DELAYS,
}


def searched(fails, **changes):
    """`fails` gives a scenario's failure, or None."""
    start = scenario(**{**LARGE, **changes})
    search = Search(start, Signature("stall", "dispatch"), 20, lambda of, _: trial(of, fails(of)))
    list(search.steps())
    return search


def stall_at(step):
    return {**STALL, "step": step}


def test_an_empty_rank_beside_a_busy_one_is_all_that_stays():
    search = searched(lambda of: stall_at(None) if 0 in of.tokens and any(of.tokens) else None)
    best = search.path[-1].scenario
    assert size_of(best) == {
        "nodes": 1,
        "ranks": 2,
        "steps": 1,
        "layers": 1,
        "tokens": 1,
        "faults": 0,
    }
    assert (search.needed, search.flaky) == (["ranks"], False)


def test_only_the_neighbour_that_matters_stays_and_its_ranks_keep_their_order():
    def fails(of):
        side = of.workload.side_traffic
        orders = {side.when_on(rank) for rank in range(of.topology.ranks)} if side else set()
        is_hit = orders >= {"before", "after"} and "all_gather" in side.operations
        return stall_at(0) if is_hit else None

    side = {"operations": ["copy", "all_gather", "all_reduce"], "when": ["before", "after"]}
    neighbours = {"side_traffic": side, "rebalance": {"every": 9}, "idle": {"every": 50}}
    best = searched(fails, workload={**LARGE["workload"], **neighbours}).path[-1].scenario
    assert (best.topology.ranks, best.workload.rebalance, best.workload.idle) == (2, None, None)
    kept = best.workload.side_traffic
    assert (kept.operations, kept.size, sorted(kept.when)) == (
        ["all_gather"],
        1024,
        ["after", "before"],
    )


def test_a_rebalance_that_matters_blocks_and_comes_early():
    def fails(of):
        return stall_at(of.workload.rebalance.starts[0]) if of.workload.rebalance else None

    workload = {**LARGE["workload"], "rebalance": {"every": 70, "mode": "background"}}
    best = searched(fails, workload=workload).path[-1].scenario.workload
    assert (best.steps, best.rebalance.first_step, best.rebalance.mode) == (2, 1, "blocking")


@pytest.mark.parametrize(("capacity", "over"), [(33, 1), (40, 0)])
def test_a_batch_stays_at_its_edge_of_the_buffer(capacity, over):
    def fails(of):
        excess = max(of.tokens) - of.capacity
        return stall_at(0) if min(excess, 1) == over else None

    workload = {**LARGE["workload"], "max_tokens_per_rank": capacity}
    best = searched(fails, workload=workload).path[-1].scenario
    assert (best.tokens, best.capacity) == ([1 + over], 1)


def test_the_fault_that_matters_stays_on_its_link_and_comes_early():
    def fails(of):
        cuts = [fault for fault in of.faults if fault.kind == "partition"]
        is_hit = cuts and cuts[0].step + 2 < of.workload.steps
        return stall_at(cuts[0].step + 2) if is_hit else None

    cut = {"kind": "partition", "link": [3, 1], "step": 50, "layer": 3}
    topology = {"nodes": 4, "ranks_per_node": 2, "hosts": list("abcd")}
    search = searched(fails, faults=[*DELAYS, cut], topology=topology)
    best = search.path[-1].scenario
    (fault,) = best.faults
    assert [best.topology.hosts[end] for end in fault.link] == ["d", "b"]
    assert (best.topology.ranks, best.workload.steps, fault.step) == (2, 3, 0)
    assert {"faults", "steps"} <= set(search.needed)


def test_another_failure_is_not_taken_for_the_one_wanted():
    search = searched(lambda of: STALL if of.model.layers > 2 else STALE)
    assert search.path[-1].scenario.model.layers == 3


def test_only_the_option_that_matters_stays():
    options = {"env": {"A": "1", "B": "2"}, "route": "rail"}
    search = searched(lambda of: STALL if "B" in of.env else None, **options)
    best = search.path[-1].scenario
    assert (best.env, best.route, search.needed) == ({"B": "2"}, "direct", ["env.B"])


def test_no_smaller_scenario_crosses_a_limit_that_the_first_kept():
    shape = {"backend": "deepep-ll", "model": {"hidden": 7168}, "faults": []}
    assert searched(lambda of: STALL, **shape).path[-1].scenario.model.hidden >= 2048


@pytest.mark.parametrize("seed", range(3))
def test_luck_does_not_shrink_a_flaky_failure_until_it_hardly_comes(seed):
    generator = random.Random(seed)

    def fails(of):
        call = int(generator.expovariate(1 / 500))
        step = call // of.model.layers
        return stall_at(step) if step < of.workload.steps else None

    search = searched(fails)
    size = size_of(search.path[-1].scenario)
    assert search.flaky and size["ranks"] <= 2
    assert size["steps"] * size["layers"] >= 50


def test_a_failure_that_does_not_come_back_gives_no_scenario():
    search = searched(lambda of: None)
    assert (search.path, search.original.runs) == ([], 20)


def test_a_scenario_that_failed_once_by_chance_is_given_up():
    flukes = iter([STALL])
    search = searched(lambda of: STALL if of.faults else next(flukes, None))
    assert search.path[-1].scenario.faults

"""Side traffic, rebalancing and idle gaps, in real runs on CPUs."""

import numpy as np
import pytest

from stress.scenario.neighbours import Transfer
from tests.targets.synthetic.shapes import serving
from tests.targets.synthetic.test_checks import bench  # noqa: F401

EVERYTHING = [operation.value for operation in Transfer]
SIDE = {"operations": EVERYTHING, "size": 256, "when": ["before", "during", "after"]}
COLLECTIVES = "tests.targets.synthetic.bad_collectives"
REBALANCE = {"every": 2, "expert_size": 256}


def calls(result, phase):
    return sum(row["count"] for row in result.rows("phases", rank=0, phase=phase, detail="summary"))


def test_all_neighbours_at_once_are_clean_and_recorded(run):
    workload = {
        "steps": 7,
        "overlap": "two_batch",
        "routing": {"kind": "moving_hotspot", "every": 3},
        "side_traffic": SIDE,
        "rebalance": REBALANCE,
    }
    result = run(model={"redundant_experts": 3}, workload=workload)
    result.assert_clean()
    assert result["reason"] == "7 clean steps, every row checked, across 3 rebalances"
    assert (calls(result, "side_traffic"), calls(result, "rebalance")) == (14, 3)


def test_requests_go_on_while_weights_move_in_the_background(run):
    rebalance = {"every": 5, "mode": "background"}
    result = run(**serving(workload={"side_traffic": {}, "rebalance": rebalance}))
    result.assert_clean()
    assert result["reason"].endswith("across 2 rebalances")
    # Each begins in one step, and is voted on in later ones.
    assert calls(result, "rebalance") >= 4


def test_rebalancing_evens_out_the_rows(run):
    workload = {"tokens_per_rank": 64, "routing": "hot_rank", "rebalance": {"every": 2}, "steps": 3}
    result = run(model={"redundant_experts": 4}, workload=workload)
    result.assert_clean()
    spans = result.rows("phases", phase="experts", detail="first", layer=0)
    before, after = ([row["rows"] for row in spans if row["step"] == step] for step in (1, 2))
    assert max(before) / min(before) > 2 > 1.5 > max(after) / min(after)


@pytest.mark.parametrize("mode", ["blocking", "background"])
def test_a_rank_that_switches_late_is_named(run, mode):
    faults = [{"kind": "late_switch", "rank": 2}]
    result = run(workload={"rebalance": {**REBALANCE, "mode": mode}}, faults=faults)
    assert result.finding == ("wrong_result", [2])
    failure = result["failure"]
    assert (failure["mismatch"], failure["sender"], result["injected"]) == ("stale_map", 2, True)
    assert failure["message"].endswith(f"the expert map that held until step {failure['step']}")
    assert failure["step"] in ((2,) if mode == "blocking" else (3, 4))


@pytest.mark.parametrize(("planted", "named"), [("KeepsTheOldMap", [3]), ("AllKeepTheOldMap", [])])
def test_a_library_with_a_stale_map_is_blamed_only_on_a_rank_that_differs(run, planted, named):
    result = run(backend=f"tests.campaign.planted:{planted}", workload={"rebalance": REBALANCE})
    assert result.finding == ("wrong_result", named)
    assert (result["failure"]["mismatch"], result["failure"]["step"]) == ("stale_map", 2)


@pytest.mark.parametrize(
    ("phase", "layer", "buffer"),
    [("side_traffic", 1, "side_received"), ("rebalance", 0, "weights_received")],
)
def test_a_flipped_bit_beside_the_rounds_is_wrong_data(run, phase, layer, buffer):
    # These checks run also in a step whose rows go unchecked.
    side = {"operations": "all_reduce"}
    workload = {"side_traffic": side, "rebalance": REBALANCE, "check_every": 3}
    fault = {"kind": "corrupt", "rank": 1, "step": 4, "layer": layer, "phase": phase}
    result = run(workload=workload, faults=[fault])
    assert result.finding == ("wrong_result", [1])
    failure = result["failure"]
    assert [failure[key] for key in ("phase", "step", "layer", "buffer")] == [
        phase,
        4,
        layer,
        buffer,
    ]


def test_a_gap_longer_than_the_deadline_is_no_stall_but_a_hang_after_it_is(run):
    workload = {"rebalance": {"every": 4}, "idle": {"every": 4, "duration": "2.5s"}}
    fault = {"kind": "hang", "rank": 3, "step": 4, "phase": "rebalance"}
    result = run(workload=workload, faults=[fault], deadlines={"step": "1.5s"})
    assert result.finding == ("stall", [3])
    assert (result["failure"]["phase"], result["failure"]["step"]) == ("rebalance", 4)
    assert "waiting in rebalance of step 4, layer 0: ranks 0-2" in result["culprit"]["evidence"]
    assert all(row["duration_s"] >= 2.5 for row in result.rows("phases", phase="idle"))
    assert calls(result, "idle") == 1


def test_a_timed_run_that_never_rebalanced_proves_nothing(run):
    result = run(workload={"steps": None, "duration": "100ms", "rebalance": {"every": "1m"}})
    assert result["verdict"] == "inconclusive"
    assert "before the experts were rebalanced" in result["reason"]


def test_rebalances_that_moved_nothing_prove_nothing(run):
    result = run(topology={"nodes": 1}, workload={"tokens_per_rank": 0, "rebalance": REBALANCE})
    assert result["verdict"] == "inconclusive"
    assert result["reason"].startswith("no rebalance moved an expert to another rank")


def test_a_sender_of_wrong_weights_is_named_though_it_is_slow_after_the_vote(run):
    fault = {"kind": "corrupt", "rank": 1, "step": 2, "phase": "rebalance"}
    workload = {"rebalance": {**REBALANCE, "mode": "background"}}
    result = run(backend=f"{COLLECTIVES}:SlowAfterAVote", workload=workload, faults=[fault])
    assert result.finding == ("wrong_result", [1])


def test_a_delay_ends_with_the_last_rebalance_before_its_until_step(run):
    fault = {"kind": "delay", "rank": 1, "phase": "rebalance", "duration": "1ms"}
    faults = [{**fault, "step": 2, "until_step": 5}]
    result = run(topology={"nodes": 1}, workload={"rebalance": REBALANCE}, faults=faults)
    result.assert_clean()
    assert [row["event"] for row in result.rows("faults")] == ["armed", "fired", "undone"]


@pytest.mark.parametrize("layout", ["token", "sorted", "expert"])
def test_rows_are_held_against_the_new_expert_map(bench, layout):  # noqa: F811
    made = bench(layout, hidden=128, rebalance={"every": 1})
    recipe = made.recipe
    by_the_old_map = made.received(made.arrivals(step=1))
    recipe.route_by(np.roll(recipe.expert_map, 3), 0)
    made.work.reroute()
    made.round()
    assert made.found == []
    made.round(by_the_old_map)
    assert [found["mismatch"] for found in made.found] == ["stale_map"]


@pytest.mark.parametrize(
    ("planted", "found"),
    [("LeavesOutAResult", ("side_received", "stale")), ("Miscounts", ("loads", "altered"))],
)
def test_a_collective_that_goes_wrong_by_itself_accuses_nobody(run, planted, found):
    workload = {"side_traffic": {"operations": "all_to_all"}, "rebalance": REBALANCE}
    # Ranks with different loads plan different moves, and then wait out the deadline.
    result = run(backend=f"{COLLECTIVES}:{planted}", workload=workload, deadlines={"step": "3s"})
    assert result.finding == ("wrong_result", [])
    failure = result["failure"]
    assert (failure["rank"], failure["step"]) == (1, 2)
    assert (failure["buffer"], failure["mismatch"]) == found


def test_ranks_that_stand_in_side_traffic_are_said_to(run):
    workload = {"side_traffic": {"operations": "all_to_all"}}
    topology, deadlines = {"nodes": 1}, {"step": "1.5s"}
    result = run(
        backend=f"{COLLECTIVES}:Hangs", topology=topology, workload=workload, deadlines=deadlines
    )
    assert result.finding == ("stall", [])
    assert (result["failure"]["phase"], result["failure"]["step"]) == ("side_traffic", 2)
    assert "side traffic had begun and not ended on ranks 0, 1" in result["culprit"]["evidence"]

"""Runs with requests, on real Gloo ranks."""

import re
from pathlib import Path

import pytest

from stress.scenario.loading import load_scenario
from stress.traffic.plan import Plan
from tests.running import merged
from tests.targets.synthetic.shapes import only_requests, planned, run_builtin, serving

CASES = {
    "vllm": {},
    "vllm-0.36": {"workload": {"scheduler": {"preset": "vllm-0.36", "graph_buckets": [8]}}},
    "sglang-groups-allgather": {
        "route": "allgather",
        "model": {"attention": "gqa", "dtype": "fp8"},
        "workload": {"scheduler": {"preset": "sglang", "attention_tp": 2}},
    },
    "sum-two-batches-rail": {
        "route": "rail",
        "workload": {"overlap": "two_batch", "scheduler": {"padding": "sum"}},
    },
    "expert-layout": {"backend": "examples.gather_backend:Gather", "workload": {"check_every": 5}},
}
LONG = {"kind": "long_context", "rank": 1, "step": 1}


@pytest.mark.parametrize("case", CASES)
def test_every_row_of_every_planned_batch_is_checked(run, case):
    # With a top-1, each token is exactly one row.
    changes = merged(CASES[case], {"model": {"num_topk": 1}})
    result, made = run(**serving(**changes)), planned(**changes)
    result.assert_clean()
    plan, workload = Plan(made), made.workload
    tokens = [sum(plan.rank_tokens(next(plan))) for _ in range(12)]
    assert len(set(tokens)) > 2
    due = sum(tokens[:: workload.check_every]) * 2 * workload.microbatches
    assert (result["checks"]["rows"], result["stragglers"]) == (due, [])
    assert {row["phase"] for row in result.rows("phases")} >= {"sync", "attention", "dispatch"}


def test_a_flipped_bit_is_traced_to_its_sender(run):
    result = run(**serving(faults=[{"kind": "corrupt", "rank": 2, "step": 7, "layer": 1}]))
    assert (result.finding, result["failure"]["step"]) == (("wrong_result", [2]), 7)


@pytest.mark.parametrize(("phase", "layer"), [("sync", 0), ("attention", 1)])
def test_a_rank_that_hangs_is_blamed_even_with_the_longest_prompt(run, phase, layer):
    hang = {"kind": "hang", "rank": 1, "step": 3, "phase": phase, "layer": layer}
    changes = {"workload": {"scheduler": {"attention_tp": 2}}, "deadlines": {"step": "2s"}}
    result = run(**serving(faults=[{**LONG, "tokens": 500}, hang], **changes))
    assert result.finding == ("stall", [1])
    assert [result["failure"][key] for key in ("phase", "step", "layer")] == [phase, 3, layer]


def test_an_idle_rank_that_skips_its_last_round_is_found_at_the_next_sync(run):
    skip = {"kind": "skip", "rank": 3, "step": 2, "layer": 1}
    changes = merged(only_requests({"rate": 0}, preset="sglang"), {"faults": [skip]})
    assert run(**changes).finding == ("dp_batch_mismatch", [3])


def test_a_long_prompt_is_load_and_no_straggler(run):
    changes = only_requests({"rate": 0}, preset="sglang", prefill_chunk=1024)
    changes |= {"faults": [{**LONG, "tokens": 8000}]}
    result = run(**merged(changes, {"workload": {"steps": 9}}))
    result.assert_clean()
    assert (result["stragglers"], result["loaded"]) == ([], [1])
    assert "rank 1 is slow with load" in result["load_evidence"][0]


def test_a_prompt_that_outlasts_the_deadline_blames_nobody(run):
    changes = only_requests({"rate": 0}, preset="sglang", prefill_chunk=200_000)
    changes |= {"faults": [{**LONG, "tokens": 200_000}], "deadlines": {"step": "2s"}}
    result = run(**changes)
    culprit = result["culprit"]
    assert (result.finding, culprit["suspects"]) == (("stall", []), [])
    assert "rank 1 is under load" in culprit["evidence"][0]
    assert "about 200,000 tokens" in culprit["evidence"][0]


def test_a_late_rank_with_the_same_requests_is_still_a_straggler(run):
    changes = only_requests({"burst": {"size": 4}, "prompt": 8, "output": 20})
    delay = {"kind": "delay", "rank": 2, "step": 2, "until_step": 11, "duration": "80ms"}
    result = run(**merged(changes, {"workload": {"steps": 12}, "faults": [delay]}))
    assert (result["stragglers"], result["loaded"]) == ([2], [])


def test_a_prompt_that_never_runs_makes_the_run_inconclusive(run):
    result = run(**serving(faults=[{**LONG, "tokens": "1m"}]))
    assert result["verdict"] == "inconclusive"
    assert "(long_context at step 1) never fired" in result["reason"]
    assert "over the budget of 400,000" in result["warnings"][0]


def test_a_rerun_is_a_run_inside_the_folder_and_decides_the_expected_operation(run):
    backend = "tests.targets.synthetic.failing_backend:FailsInCombine"
    result = run(**serving(backend=backend, expect={"operation": "dispatch"}))
    assert (result.finding, result["failure"]["step"]) == (("illegal_address", [1]), 2)
    assert (result["verdict"], result["rerun"]["operation"]) == ("fail", "combine")
    assert result["reason"].endswith("(expected operation dispatch)")
    again = load_scenario(Path(result["path"]) / "rerun")
    assert (again.compute.sync, again.workload.steps) == (True, 3)


def test_a_hunt_says_whether_it_reproduced(run):
    clean = run(**serving(hunt=["process_died"]))
    assert clean["verdict"] == "pass"
    assert clean["reason"].startswith("not reproduced in 24 dispatches")
    kill = {"kind": "kill", "rank": 0, "step": 2, "phase": "sync"}
    found = run(**serving(hunt=["process_died"], faults=[kill]))
    assert (found["verdict"], found["injected"]) == ("fail", True)
    assert found["reason"].startswith("injected after")


def test_incident_004_is_refused_by_the_idle_ranks_alone(cluster, tmp_path):
    result = run_builtin(
        cluster, tmp_path, "incident-004", "topology={nodes: 2, ranks_per_node: 2}"
    )
    assert (result["verdict"], result["reproduction"]) == ("pass", "modelled")
    assert sorted(row["rank"] for row in result.rows("failures")) == [1, 2, 3]
    assert (result["culprit"]["ranks"], result["culprit"]["suspects"]) == ([], [])


def test_incident_001_has_the_waits_of_the_report(cluster, tmp_path):
    result = run_builtin(cluster, tmp_path, "incident-001", "backend_options.timeout=5s")
    assert result["verdict"] == "pass", result["reason"]
    awaited = {row["rank"]: row["awaited"] for row in result.rows("failures", source="exception")}
    assert awaited[4] == [7, 12]
    assert 15 in awaited[7]
    assert re.search(r"rank 4 awaits rank 12\b", " ".join(result["culprit"]["evidence"]))


def test_a_run_in_which_no_request_comes_does_not_say_that_rows_were_checked(run):
    result = run(**only_requests({"rate": 0}, idle_batch="empty"))
    assert (result["checks"]["rows"], result["reason"]) == (
        0,
        "6 clean steps, with no row to check",
    )

"""Clean runs, and what they leave behind."""

import os
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
import torch

from stress.history.records import TABLES
from stress.scenario.loading import load_scenario
from tests.running import heaps_of_agents, scenario

ROUTINGS = [
    {"kind": "group_limited"},
    {"kind": "hot_experts", "experts": [3], "share": 1},
    {"kind": "hot_node", "node": 1, "share": 0.99},
]


@pytest.mark.parametrize("routing", ROUTINGS, ids=lambda routing: routing["kind"])
def test_heavy_skew_and_idle_ranks_are_clean(run, routing):
    workload = {"routing": routing, "tokens_per_rank": [0, 40, 0, 1]}
    result = run(workload=workload, model={"topk_groups": 2})
    result.assert_clean()
    assert result["stragglers"] == []


@pytest.mark.parametrize("ranks", [1, 3])
def test_any_number_of_ranks_will_do(run, ranks):
    run(topology={"nodes": 1, "ranks_per_node": ranks}).assert_clean()


def test_a_run_of_a_set_duration_ends_on_one_step_everywhere(run):
    result = run(workload={"steps": None, "duration": "1s", "check_every": 3})
    result.assert_clean()
    assert {row["steps_completed"] for row in result.rows("ranks")} == {result["steps_completed"]}
    assert result["checks"]["batches"] == 4 * 2 * -(-result["steps_completed"] // 3)
    assert "only 1 step in 3 checked" in result["reason"]


def test_the_folder_is_plain_parquet_and_replays_the_same_rows(run):
    first = run(seed=7)
    folder = Path(first["path"])
    for table in TABLES:
        columns = pq.read_table(folder / table.table).column_names
        assert columns[:2] == ["run_id", "format"]
        query = f"select count(*) from '{folder}/{table.table}/*.parquet' where run_id != ?"
        assert duckdb.execute(query, [first["run_id"]]).fetchone() == (0,)
    assert [(row["verdict"], row["steps_completed"]) for row in first.rows("runs")] == [("pass", 6)]
    summaries = first.rows("phases", rank=0, detail="summary", phase="dispatch")
    assert sum(row["count"] for row in summaries) == 6 * 2
    assert load_scenario(folder).model_dump() == scenario(seed=7).model_dump()
    assert run(seed=7)["checks"] == first["checks"] != run(seed=8)["checks"]


def test_an_agent_has_one_heap_and_its_ranks_do_not_inherit_that(run, cluster):
    seen = {dict(row["env"]).get("GLIBC_TUNABLES") for row in run().rows("ranks")}
    assert seen == {os.environ.get("GLIBC_TUNABLES")}
    assert heaps_of_agents(cluster) == [1, 1]


def test_each_rank_is_recorded_with_its_environment_less_secrets(run):
    env = {"NCCL_DEBUG": "WARN", "HF_TOKEN": "hunter2hunter2", "PROXY": "http://me:hunter2@proxy"}
    result = run(env=env)
    rows = result.rows("ranks")
    assert [(row["rank"], row["node"]) for row in rows] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    for row in rows:
        assert dict(row["env"])["NCCL_DEBUG"] == "WARN"
        assert dict(row["env"])["HOME"] == str(Path.home())
        assert dict(row["versions"])["torch"] == torch.__version__
        assert row["host"]
    assert "hunter2" not in str(rows) + (Path(result["path"]) / "scenario.yaml").read_text()


@pytest.mark.parametrize(
    ("require", "verdict"),
    [
        ({"hosts": 1, "gpus": 0, "transport": "tcp"}, "pass"),
        ({"hosts": 2}, "fail"),
        ({"gpus": 1}, "fail"),
        ({"transport": "rdma"}, "fail"),
    ],
)
def test_require_is_held_against_what_really_ran(run, require, verdict):
    result = run(require=require)
    assert (result["verdict"], result["outcome"]) == (verdict, "clean")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize("backend", ["deepep", "nccl"])
def test_a_gpu_back_end_with_no_gpu_is_inconclusive_and_says_why(run, backend):
    result = run(backend=backend, expect={"failure": "stall"})
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
    assert "needs a CUDA GPU" in result["reason"]
    assert (result["hosts"], result["gpus"], result["failure"]) == (0, 0, None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"backend": "no_such_module:Backend"}, "No module named 'no_such_module'"),
        ({"backend": "json:JSONDecoder"}, "not a subclass"),
        ({"env": {"PYTHONHOME": "/nowhere"}}, "cannot be started"),
    ],
)
def test_what_cannot_be_loaded_does_not_start(run, changes, words):
    result = run(**changes)
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
    assert words in result["reason"]

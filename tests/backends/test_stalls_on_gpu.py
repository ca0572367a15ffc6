"""Ranks that stay away, on the real libraries."""

import pytest

from tests.gpu import DEEPEP, on_gpu

pytestmark = pytest.mark.gpu
DEADLINE_S = 4
V3 = {"preset": "deepseek-v3", "hidden": 7168, "num_experts": 256, "num_topk": 8, "groups": 8}


def assert_named_in_time(result, rank, place):
    assert result.finding == ("stall", [rank])
    failure = result["failure"]
    assert (failure["step"], failure["layer"], failure["phase"]) == place
    assert DEADLINE_S <= failure["detected_after_s"] <= DEADLINE_S + 1
    assert result["faults"][0]["fired"]


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 4), ("deepep", 8)])
@pytest.mark.parametrize("frozen", [False, True])
def test_deepseek_v3_shapes(run, backend, ranks, frozen):
    workload = {"steps": 22, "tokens_per_rank": 128, "routing": {"kind": "zipf", "alpha": 1.2}}
    topology = {"nodes": 2, "ranks_per_node": ranks // 2}
    faults = [{"kind": "freeze", "rank": ranks - 3, "step": 20}] * frozen
    changes = on_gpu(backend, model=V3, workload=workload, topology=topology, faults=faults)
    result = run(**changes, deadlines={"step": DEADLINE_S})
    if frozen:
        assert_named_in_time(result, ranks - 3, (20, 0, "dispatch"))
    else:
        result.assert_clean()
    for row in result.rows("ranks"):
        assert row["gpu_uuid"].startswith("GPU-")
        assert ("nccl" if backend == "nccl" else "deep_ep") in dict(row["versions"])
    assert result["shared_gpus"] == result["speed"]["shared_gpu"] == (result["gpus"] < ranks)


@pytest.mark.parametrize("backend", DEEPEP)
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize(("kind", "rank"), [("freeze", 0), ("hang", 2)])
def test_a_stalled_rank_is_named_and_placed(run, backend, cuda_graph, kind, rank):
    fault = {"kind": kind, "rank": rank, "step": 3, "layer": 1, "phase": "combine"}
    changes = on_gpu(backend, workload={"cuda_graph": cuda_graph}, faults=[fault])
    result = run(**changes, deadlines={"step": DEADLINE_S})
    between_replays = cuda_graph and kind == "freeze"
    assert_named_in_time(result, rank, (3, 0, "dispatch") if between_replays else (3, 1, "combine"))
    assert {row["clock"] for row in result.rows("phases", phase="dispatch")} == {"device"}
    assert bool(result.rows("phases", phase="graph_replay")) == cuda_graph


@pytest.mark.alone
@pytest.mark.parametrize("backend", ["deepep", "deepep-v2"])
def test_lingering_records_the_librarys_timeout_and_the_launch_failure(run, backend):
    options = {"num_gpu_timeout_secs": 20} if backend == "deepep-v2" else {}
    faults = [{"kind": "hang", "rank": 1, "step": 3}]
    changes = on_gpu(
        backend, backend_options=options, faults=faults, topology={"ranks_per_node": 2}
    )
    result = run(**changes, deadlines={"step": DEADLINE_S, "linger": "21m"})
    assert_named_in_time(result, 1, (3, 0, "dispatch"))
    messages = [row["message"] for row in result.rows("failures", rank=0, first=False)]
    timeout = next(
        at for at, text in enumerate(messages) if text.startswith("DeepEP") and "timeout" in text
    )
    assert any("unspecified launch failure" in text for text in messages[timeout + 1 :]), messages
    assert {"ep_timeout", "launch_failure"} <= set(result["consequences"])


def test_survivors_go_on_without_a_dead_rank_in_shrink_mode(run):
    changes = on_gpu(
        "deepep-ll",
        backend_options={"enable_shrink": True},
        faults=[{"kind": "kill", "rank": 2, "step": 2}],
        expect={"failure": "process_died", "culprit": {"rank": 2}},
    )
    result = run(**changes)
    assert result["verdict"] == "pass", result["reason"]
    assert result["survival"] == {"lost": [2], "masked": [2], "steps_completed": 6, "problem": None}
    waits = [row for row in result.rows("traffic", dst_rank=0) if row["dispatch_wait_cycles"]]
    assert max(waits, key=lambda row: row["dispatch_wait_cycles"])["src_rank"] == 2


def test_a_dropped_message_on_the_nccl_rail_is_awaited_by_name(run):
    changes = on_gpu(
        "nccl",
        route="rail",
        topology={"nodes": 2, "ranks_per_node": 2},
        backend_options={"timeout": "8s"},
        faults=[{"kind": "drop", "from_rank": 3, "to_rank": 1, "step": 2}],
    )
    result = run(**changes)
    assert (result["failure"]["kind"], result["culprit"]["kind"]) == ("collective_timeout", "link")
    assert "hop dispatch_rail, awaited rank 3" in result.log(1)

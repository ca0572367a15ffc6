"""Side traffic, rebalancing and idle gaps on the real libraries."""

import pytest

from tests.gpu import on_gpu
from tests.targets.synthetic.shapes import run_builtin, serving
from tests.targets.synthetic.test_neighbours import EVERYTHING

pytestmark = pytest.mark.gpu
TWO = {"ranks_per_node": 2}


@pytest.mark.alone
def test_a_side_stream_collective_deadlocks_the_low_latency_kernels(cluster, tmp_path):
    on_gpu("deepep-ll")
    result = run_builtin(cluster, tmp_path, "side-stream-deadlock", "deadlines.step=2.5s")
    assert (result["verdict"], result["injected"]) == ("pass", False), result["reason"]
    assert result["culprit"]["kind"] == "unknown"
    assert "not ended on rank 0, and not on rank 1" in " ".join(result["culprit"]["evidence"])
    run_builtin(cluster, tmp_path, "side-stream-deadlock-control").assert_clean()


@pytest.mark.parametrize(
    ("backend", "cuda_graph", "mode", "when"),
    [
        ("deepep-ll", True, "blocking", "during"),
        ("deepep-v2", False, "background", "after"),
        ("nccl", False, "blocking", "before"),
    ],
)
def test_all_neighbours_at_once_are_clean(run, backend, cuda_graph, mode, when):
    workload = {
        "steps": 8,
        "cuda_graph": cuda_graph,
        "routing": "zipf",
        "side_traffic": {"operations": EVERYTHING, "size": "4KiB", "when": when, "max_ctas": 1},
        "rebalance": {"every": 3, "mode": mode},
        "idle": {"every": 4, "duration": "50ms"},
    }
    model = {"redundant_experts": 4}
    result = run(**on_gpu(backend, topology=TWO, model=model, workload=workload))
    result.assert_clean()
    assert result["reason"].endswith("across 2 rebalances")


def test_requests_with_graphs_beside_neighbours_are_clean(run):
    workload = {"cuda_graph": True, "side_traffic": {}, "rebalance": {"every": 4}}
    run(**on_gpu("deepep-auto", topology=TWO, **serving(workload=workload))).assert_clean()


@pytest.mark.parametrize(
    ("fault", "buffer"),
    [
        ({"kind": "late_switch"}, "received"),
        ({"kind": "corrupt", "phase": "side_traffic", "layer": 1}, "side_received"),
    ],
)
def test_wrong_data_is_named_under_graph_replay(run, fault, buffer):
    workload = {"cuda_graph": True, "side_traffic": {}, "rebalance": {"every": 3}}
    faults = [{**fault, "rank": 1, "step": 3}]
    result = run(**on_gpu("deepep-ll", topology=TWO, workload=workload, faults=faults))
    assert result.finding == ("wrong_result", [1])
    assert (result["failure"]["step"], result["failure"]["buffer"]) == (3, buffer)
    assert result["faults"][0]["fired"]

"""Each GPU fault makes the real driver or library fail, and is blamed on its rank."""

import pytest

from tests.gpu import DEEPEP, on_gpu

pytestmark = pytest.mark.gpu
GRAPH = {"cuda_graph": True}
AT = {"rank": 2, "step": 3, "layer": 1}


@pytest.mark.alone
@pytest.mark.parametrize(
    ("backend", "workload", "fault", "kind", "words"),
    [
        ("deepep", {}, {"kind": "trap", **AT}, "launch_failure", "unspecified launch failure"),
        ("deepep-ll", GRAPH, {"kind": "trap", **AT}, "launch_failure", "unspecified launch"),
        ("deepep-v2", {}, {"kind": "illegal_address", **AT}, "illegal_address", "illegal memory"),
        ("deepep-ll", GRAPH, {"kind": "illegal_address", **AT}, "illegal_address", "illegal mem"),
        ("deepep-ll", GRAPH, {"kind": "capture_violation", "rank": 2}, "graph_capture", "captur"),
        ("deepep", {}, {"kind": "tma_descriptor", **AT}, "tma_descriptor", "INVALID_VALUE"),
        ("deepep-ll", {}, {"kind": "over_capacity", **AT}, "ep_assertion", "tokens_per_rank"),
        ("deepep-v2", {}, {"kind": "over_capacity", **AT}, "ep_assertion", "tokens_per_rank"),
        ("deepep-ll", {}, {"kind": "sm_contention", "duration": "20s", **AT}, "stall", "progress"),
        ("deepep-ll", GRAPH, {"kind": "skip", **AT}, "dp_batch_mismatch", "left out dispatch"),
        ("deepep-v2", GRAPH, {"kind": "kill", **AT, "layer": 0}, "process_died", "SIGKILL"),
    ],
)
def test_a_fault_is_classified_placed_and_blamed(run, backend, workload, fault, kind, words):
    result = run(**on_gpu(backend, workload=workload, faults=[fault]), deadlines={"step": "5s"})
    assert result.finding == (kind, [2])
    failure = result["failure"]
    assert words in failure["message"]
    assert (failure["step"], failure.get("layer")) == (fault.get("step"), fault.get("layer"))
    assert failure["phase"] == ("dispatch" if "step" in fault else "graph_capture")
    assert [row["event"] for row in result.rows("faults")] == ["armed", "fired", "undone"]


@pytest.mark.parametrize("backend", DEEPEP)
def test_replays_are_clean_under_mild_faults_and_fewer_checks(run, backend):
    faults = [
        {"kind": "delay", "rank": 1, "step": 1, "until_step": 2, "duration": "50ms"},
        {"kind": "sm_contention", "rank": 2, "step": 3, "duration": "100ms", "sms": 8},
        {"kind": "tma_descriptor", "rank": 3, "step": 4, "stride": 128},
    ]
    workload = {**GRAPH, "overlap": "two_batch", "check_every": 2, "tokens_per_rank": [16, 0, 3, 9]}
    result = run(**on_gpu(backend, workload=workload, model={"dtype": "fp8"}, faults=faults))
    result.assert_clean()
    assert result["checks"]["batches"] == 4 * 3 * 2 * 2
    assert "only 1 step in 2 checked" in result["reason"]


@pytest.mark.parametrize(
    ("backend", "options", "seen"),
    [
        ("deepep", {"num_nvl_bytes": 1024}, "num_nvl_bytes"),
        ("deepep", {"deepep_config": '{"normal_dispatch": {"num_sms": 7}}'}, "num_sms"),
        ("deepep-ll", {"num_rdma_bytes": "1MiB"}, "num_rdma_bytes"),
    ],
)
def test_options_reach_the_library_and_an_error_on_every_rank_accuses_none(
    run, backend, options, seen
):
    result = run(**on_gpu(backend, backend_options=options))
    assert result.finding == ("ep_assertion", [])
    assert seen in result["failure"]["message"]


def test_the_environment_is_recorded_as_deepep_left_it(run):
    options = {"num_qps_per_rank": 9, "return_recv_hook": False}
    changes = on_gpu("deepep-ll", backend_options=options, topology={"ranks_per_node": 2})
    result = run(**changes, env={"NVSHMEM_MAX_TEAMS": "20"})
    result.assert_clean()
    env = dict(result.rows("ranks", rank=0)[0]["env"])
    assert (env["NVSHMEM_IBGDA_NUM_RC_PER_PE"], env["NVSHMEM_MAX_TEAMS"]) == ("9", "7")
    assert "NVSHMEM_MAX_TEAMS" in result["warnings"][0]

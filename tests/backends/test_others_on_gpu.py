"""NCCL EP and FlashInfer's one-sided all-to-all under graphs, requests and faults."""

import pytest

from tests.gpu import OTHERS, on_gpu
from tests.targets.synthetic.shapes import serving

pytestmark = pytest.mark.gpu
EACH = pytest.mark.parametrize("backend", OTHERS)
GRAPH = {"cuda_graph": True}
AT = {"rank": 2, "step": 3, "layer": 1}
TWO_RANKS = {"ranks_per_node": 2}


@EACH
def test_replays_of_two_fp8_batches_are_clean_beside_an_idle_rank(run, backend):
    workload = {**GRAPH, "overlap": "two_batch", "tokens_per_rank": [16, 0, 3, 9]}
    faults = [{"kind": "delay", "rank": 1, "step": 1, "until_step": 2, "duration": "50ms"}]
    result = run(**on_gpu(backend, workload=workload, model={"dtype": "fp8"}, faults=faults))
    result.assert_clean()
    assert result["checks"]["batches"] == 4 * 6 * 2 * 2
    versions = dict(result.rows("ranks", rank=0)[0]["versions"])
    assert ("flashinfer-python" if backend == "one-sided" else "nccl-extensions") in versions


@EACH
@pytest.mark.parametrize(
    ("workload", "fault", "kind"),
    [
        ({}, {"kind": "freeze", "phase": "combine"}, "stall"),
        (GRAPH, {"kind": "hang"}, "stall"),
        ({}, {"kind": "kill"}, "process_died"),
        ({}, {"kind": "over_capacity"}, "ep_assertion"),
        pytest.param(GRAPH, {"kind": "trap"}, "launch_failure", marks=pytest.mark.alone),
    ],
    ids=["freeze", "hang", "kill", "over_capacity", "trap"],
)
def test_a_fault_is_classified_placed_and_blamed(run, backend, workload, fault, kind):
    changes = on_gpu(backend, workload=workload, faults=[{**fault, **AT}])
    result = run(**changes, deadlines={"step": "4s"})
    assert result.finding == (kind, [2])
    place = [result["failure"][key] for key in ("step", "layer", "phase")]
    assert place == [3, 1, fault.get("phase", "dispatch")]


@EACH
def test_requests_are_served_clean(run, backend):
    run(**on_gpu(backend, **serving(workload=GRAPH), topology=TWO_RANKS)).assert_clean()


@pytest.mark.alone
@pytest.mark.parametrize(
    ("backend", "options", "words"),
    [
        ("nccl-ep-ll", {"timeout": "8s"}, "NCCL EP timeout for dispatch receive, rank 0"),
        ("one-sided", {"timeout_sec": 8}, "dispatch: rank 0 timed out waiting for rank 1"),
    ],
    ids=["nccl-ep-ll", "one-sided"],
)
def test_the_librarys_own_timeout_is_recorded(run, backend, options, words):
    faults = [{"kind": "hang", "rank": 1, "step": 3}]
    changes = on_gpu(backend, backend_options=options, faults=faults, topology=TWO_RANKS)
    result = run(**changes, deadlines={"step": "60s"})
    assert result.finding == ("ep_timeout", [1])
    assert words in result["failure"]["message"]


def test_nccl_ep_masks_a_dead_rank_and_the_others_go_on(run):
    changes = on_gpu(
        "nccl-ep-ll",
        backend_options={"enable_mask": True, "timeout": "8s", "send_only": False},
        faults=[{"kind": "kill", "rank": 2, "step": 2}],
        expect={"failure": "process_died", "culprit": {"rank": 2}},
    )
    result = run(**changes)
    assert result["verdict"] == "pass", result["reason"]
    assert result["survival"] == {"lost": [2], "masked": [2], "steps_completed": 6, "problem": None}

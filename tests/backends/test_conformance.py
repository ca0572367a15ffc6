"""What every back end must do. Each case is a real run, with every element checked."""

import pytest

from tests.gpu import OTHERS, on_gpu
from tests.running import merged

ON_CPU = {"topology": {"nodes": 2, "ranks_per_node": 2}, "model": {"hidden": 256}}
BACKENDS = {
    "gloo": {**ON_CPU, "backend": "gloo"},
    "gloo-rail": {**ON_CPU, "backend": "gloo", "route": "rail"},
    "gloo-allgather": {**ON_CPU, "backend": "gloo", "route": "allgather"},
    "example": {**ON_CPU, "backend": "examples.gather_backend:Gather"},
}
GPU_BACKENDS = ["nccl", "nccl-rail", "nccl-allgather", "deepep", "deepep-ll", "deepep-v2"]
GPU_BACKENDS += OTHERS
# Each differs from the plain case in several ways at once, since a run on a GPU is slow to start.
CASES = {
    "plain": {},
    "fp8-uneven-skewed": {
        "model": {"dtype": "fp8"},
        "workload": {"tokens_per_rank": [16, 0, 1, 9], "routing": {"kind": "zipf", "alpha": 2}},
    },
    "fp8-ue8m0": {"model": {"dtype": "fp8-ue8m0", "hidden": 2048}},
    "two-batches-one-hot-rank": {
        "workload": {"overlap": "two_batch", "routing": {"kind": "hot_rank", "rank": 2, "share": 1}}
    },
    "redundant-moving-below-capacity": {
        "model": {"num_experts": 12, "redundant_experts": 4},
        "workload": {
            "tokens_per_rank": 5,
            "max_tokens_per_rank": 16,
            "routing": {"kind": "moving_hotspot", "every": 2},
        },
    },
}


@pytest.fixture(
    params=[*BACKENDS, *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS)]
)
def backend(request):
    if request.param in BACKENDS:
        return BACKENDS[request.param]
    if request.param in ("nccl-rail", "nccl-allgather"):
        return on_gpu("nccl", route=request.param[5:], topology=ON_CPU["topology"])
    return on_gpu(request.param)


@pytest.mark.parametrize("case", CASES)
def test_every_row_arrives_and_every_sum_is_right(run, backend, case):
    result = run(**merged(backend, CASES[case]))
    result.assert_clean()
    microbatches = 2 if "two-batches" in case else 1
    assert result["checks"]["batches"] == 4 * 6 * 2 * microbatches
    assert result["checks"]["rows"] == sum(row["rows"] for row in result.rows("traffic")) > 0
    if "hot-rank" in case:
        assert {row["dst_rank"] for row in result.rows("traffic") if row["rows"]} == {2}
    if "uneven" in case:
        assert 1 not in {row["src_rank"] for row in result.rows("traffic") if row["rows"]}


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_a_flipped_bit_travels_and_is_caught(run, backend, phase):
    result = run(**backend, faults=[{"kind": "corrupt", "rank": 2, "step": 3, "phase": phase}])
    assert result.finding == ("wrong_result", [2])
    buffers = {row["buffer"] for row in result.rows("failures")}
    assert buffers >= (
        {"sent", "received"} if phase == "dispatch" else {"expert_output", "combined"}
    )

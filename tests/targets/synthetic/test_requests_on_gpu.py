"""Requests on real GPUs."""

import importlib.metadata
import importlib.util

import pytest

from tests.gpu import on_gpu
from tests.running import merged
from tests.targets.synthetic.shapes import run_builtin, serving
from tests.targets.synthetic.test_compute import REAL_DIMS, needs

pytestmark = pytest.mark.gpu
# Each chunk of a long prefill is larger than the last, and torch keeps the blocks of them all.
GROWS_INTO_FREE_MEMORY = pytest.mark.alone
SGLANG = {"preset": "sglang"}
CASES = {
    "nccl-groups": ("nccl", {"route": "allgather", "workload": {"scheduler": {"attention_tp": 2}}}),
    "deepep-auto-graphs": (
        "deepep-auto",
        {"model": {"dtype": "fp8"}, "workload": {"cuda_graph": True, "scheduler": SGLANG}},
    ),
    "deepep-ll-graphs": ("deepep-ll", {"workload": {"cuda_graph": True, "check_every": 2}}),
    "deepep-v2-graphs": ("deepep-v2", {"workload": {"cuda_graph": True, "scheduler": SGLANG}}),
}


def on_two_ranks(backend, changes):
    if backend == "deepep-auto" and not importlib.util.find_spec("deep_ep"):
        pytest.skip("needs the deep_ep package")
    base = serving(workload={"steps": 24, "requests": {"rate": 0.5}})
    return merged(merged(base, on_gpu(backend, topology={"ranks_per_node": 2})), changes)


@pytest.mark.parametrize("case", CASES)
def test_every_row_is_checked_as_the_batches_change(run, case):
    run(**on_two_ranks(*CASES[case])).assert_clean()


def test_a_flipped_bit_is_caught_between_replays_of_deepep_auto(run):
    fault = {"kind": "corrupt", "rank": 0, "step": 9}
    changes = {"workload": {"cuda_graph": True}, "faults": [fault]}
    result = run(**on_two_ranks("deepep-auto", changes))
    assert (result.finding, result["failure"]["step"]) == (("wrong_result", [0]), 9)


@needs("flashinfer")
def test_flashinfer_serves_requests(run):
    changes = {"model": REAL_DIMS, "workload": {"compute": {"attention": "flashinfer"}}}
    result = run(**on_two_ranks("nccl", changes))
    result.assert_clean()
    assert "flashinfer" in dict(result.rows("ranks")[0]["versions"])


@pytest.mark.alone
def test_incident_000_surfaces_in_the_bmm_and_the_rerun_names_the_kernel(cluster, tmp_path):
    result = run_builtin(cluster, tmp_path, "incident-000")
    failure, rerun = result["failure"], result["rerun"]
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in failure["message"]
    assert (failure["phase"], failure["operation"]) == ("graph_capture", "attention.value_bmm")
    assert (rerun["operation"], rerun["kind"]) == ("attention.decode", "illegal_address")
    assert result["verdict"] == "pass"


@GROWS_INTO_FREE_MEMORY
def test_incident_002_is_refused_by_the_driver(cluster, tmp_path):
    result = run_builtin(cluster, tmp_path, "incident-002")
    assert "INVALID_VALUE for a stride of 2305843007066210304" in result["failure"]["message"]
    assert result["verdict"] == "pass"


@pytest.mark.alone
@needs("deep_gemm")
def test_incident_003_depends_on_the_version(cluster, tmp_path):
    result = run_builtin(cluster, tmp_path, "incident-003")
    if importlib.metadata.version("sgl-deep-gemm") == "0.1.0":
        assert (result["verdict"], result["failure"]["kind"]) == ("pass", "illegal_address")
    else:
        assert (result["outcome"], result["steps_completed"]) == ("clean", 8)


@pytest.mark.parametrize(
    "number",
    [
        "000",
        pytest.param("002", marks=GROWS_INTO_FREE_MEMORY),
        pytest.param("003", marks=needs("deep_gemm")),
    ],
)
def test_the_control_is_clean(cluster, tmp_path, number):
    run_builtin(cluster, tmp_path, f"incident-{number}-control").assert_clean()

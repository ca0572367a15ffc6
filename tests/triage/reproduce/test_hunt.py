"""A hunt must reach what the built-in scenario of the same incident reaches."""

import shlex

import pytest
from stress.scenario.loading import load_scenario, parse_scenario
from stress.scenario.schema import Scenario
from stress.triage.reproduce.scenario import scenario_text

IN_CAPTURE = """[2026-02-03 04:05:06 DP3 TP3] Scheduler hit an exception: Traceback (most recent call last):
  File "/app/cuda_graph_runner.py", line 9, in capture
    torch.bmm(
RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmStridedBatchedEx`
"""
ACROSS_NODES = "DeepEP dispatch forwarder timeout (RDMA meta), channel: 4, RDMA: 0, nvl: 4, src RDMA lane: 1, dst NVL: 2, meta: 0, 0, 0, 0"
AFTER_AN_UPGRADE = """python3 -m sglang.launch_server --model-path=zai-org/GLM-5-FP8 --tp 8
It crashes during CUDA graph capture with CUDA_ERROR_ILLEGAL_ADDRESS.
"""


@pytest.fixture
def written(case_of):
    def text(log, drill=False):
        case = case_of(log)
        return scenario_text(case, case.diagnosis.failure, drill)

    return text


def with_faults_of(name, scenario):
    """Loading refuses a fault, or an expected operation, that has no place in the scenario."""
    known = load_scenario(name).model_dump(include={"faults", "expect"}, exclude_none=True)
    own = scenario.model_dump(exclude_unset=True, exclude={"hunt"})
    return Scenario.model_validate(own | known)


def test_incident_000_captures_real_attention(written):
    hunt, known = parse_scenario(written(IN_CAPTURE), "a"), load_scenario("incident-000")
    assert not hunt.faults and known.expect.failure in hunt.hunt
    assert hunt.workload.cuda_graph and hunt.compute == known.compute
    assert set(hunt.sizes.buckets) >= set(known.sizes.buckets)
    assert (hunt.backend, hunt.route, hunt.scheduler.preset) == ("nccl", "allgather", "sglang")
    assert with_faults_of("incident-000", hunt).faults == known.faults
    (fault,) = parse_scenario(written(IN_CAPTURE, drill=True), "a").faults
    assert fault == known.faults[0].model_copy(update={"rank": 3})


def test_incident_001_has_every_batch_of_the_built_in_hunt(written):
    hunt, known = parse_scenario(written(ACROSS_NODES), "a"), load_scenario("incident-001-hunt")
    for key in ("hunt", "topology", "backend", "sizes", "faults"):
        assert getattr(hunt, key) == getattr(known, key)
    for key in ("requests", "routing"):
        assert getattr(hunt.workload, key) == getattr(known.workload, key)
    assert hunt.deadlines.step > 1000


def test_incident_001_is_offered_the_soft_nic(written):
    text = written(ACROSS_NODES)
    words = shlex.split(text.splitlines()[-1].lstrip("# "))
    assert words[:3] == ["epstress", "run", "FILE"]
    soft = parse_scenario(text, "a", words[4::2])
    assert soft.topology.has_soft_nic and with_faults_of("incident-001-kernels", soft).faults
    assert "rdma=soft" not in written("RuntimeError: DeepEP error: CPU recv timeout")


def test_incident_003_runs_the_indexer_against_a_guard_page(written):
    hunt, known = parse_scenario(written(AFTER_AN_UPGRADE), "a"), load_scenario("incident-003")
    assert not hunt.faults and known.expect.failure in hunt.hunt
    assert (hunt.guard_pages, hunt.compute, hunt.model.preset) == (True, known.compute, "glm-5")
    # The kernel overreads only if a decode has fewer pieces of 256 tokens than the GPU has SMs.
    requests = hunt.workload.requests
    pieces = -(-(requests.prompt.max + requests.output.max) // 256)
    assert requests.output.max > 1 and requests.burst.size // hunt.sizes.groups * pieces < 132

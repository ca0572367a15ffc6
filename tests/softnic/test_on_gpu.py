"""DeepEP's cross-node kernels over the soft NIC."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import load_scenario
from tests.gpu import on_gpu
from tests.running import ROOT, Result, merged, scenario

pytestmark = pytest.mark.gpu


def soft(backend, nodes, ranks_per_node, **changes):
    base = {
        "topology": {"nodes": nodes, "ranks_per_node": ranks_per_node, "rdma": "soft"},
        "model": {"layers": 1, "num_experts": 64, "num_topk": 8},
        "workload": {"steps": 3, "tokens_per_rank": 64},
        "deadlines": {"step": "30s", "linger": 0},
    }
    return on_gpu(backend, **merged(base, changes))


@pytest.mark.parametrize(("dtype", "graph"), [("bf16", False), ("fp8", True)])
@pytest.mark.parametrize(
    ("backend", "nodes", "ranks_per_node"),
    [
        ("deepep", 2, 8),
        ("deepep-ll", 2, 8),
        ("deepep-v2", 2, 2),
        pytest.param("deepep", 4, 8, marks=pytest.mark.alone),
    ],
)
def test_every_element_is_right_beside_idle_ranks(
    run, backend, nodes, ranks_per_node, dtype, graph
):
    tokens = [(64, 0, 1, 37)[rank % 4] for rank in range(nodes * ranks_per_node - 1)] + [0]
    # Across nodes, the normal kernels cannot be replayed: see the limit `graph_padding`.
    workload = {"tokens_per_rank": tokens, "cuda_graph": graph and backend != "deepep"}
    result = run(**soft(backend, nodes, ranks_per_node, model={"dtype": dtype}, workload=workload))
    result.assert_clean()
    assert (result["transport"], result["gpus"]) == ("soft-rdma", 1)
    crossing = [row for row in result.rows("traffic") if row["link"] in ("rail", "cross_rail")]
    # A token that crosses takes at least one FP8 row there, however many experts it has.
    assert result["soft_nic"]["sent_bytes"] > sum(row["rows"] for row in crossing) * 2048 / 8 > 0
    assert all(row["sent"] == row["received"] for row in result.rows("queues"))


def test_requests_in_both_modes_stay_exact_under_an_adversarial_schedule(run):
    workload = {
        "steps": 5,
        "tokens_per_rank": None,
        "max_tokens_per_rank": 16,
        "overlap": "two_batch",
        "requests": {"burst": {"size": 3}, "prompt": 100, "output": 8},
    }
    result = run(**soft("deepep-auto", 2, 8, workload=workload, rdma_schedule="adversarial"))
    result.assert_clean()
    stored = yaml.safe_load(Path(result["path"], "rdma_schedule.yaml").read_text())
    assert len(stored["rdma_schedule"]) == result["soft_nic"]["holds"] > 0


def test_a_healthy_fabrics_faults_only_delay_and_it_never_counts_as_rdma(run):
    faults = [
        {"kind": "rdma_stall", "from_rank": 0, "to_rank": 3, "step": 0, "duration": 0.3},
        {"kind": "flap", "link": [0, 1], "step": 1, "down": 0.1, "up": 0.1},
    ]
    result = run(**soft("deepep-ll", 2, 2, faults=faults, require={"transport": "rdma"}))
    assert (result["outcome"], result["verdict"]) == ("clean", "fail")
    assert result["reason"] == "require.transport is rdma, and the run had soft-rdma"
    assert all(fault["fired"] for fault in result["faults"])


def test_a_fault_that_meets_no_request_is_inconclusive(run):
    fault = {"kind": "rdma_drop", "from_rank": 0, "to_rank": 3, "qps": [999]}
    result = run(**soft("deepep-ll", 2, 2, faults=[fault]))
    assert result["verdict"] == "inconclusive"
    assert "no request of the run met it" in result["reason"]


def test_a_flipped_bit_in_the_experts_counts_is_caught(run):
    # The second write of a hybrid dispatch, on its first queue pair, holds those counts.
    fault = {"from_rank": 1, "to_rank": 3, "qps": [0], "op": "write", "after": 1, "step": 1}
    result = run(**soft("deepep-v2", 2, 2, faults=[{"kind": "rdma_corrupt", **fault}]))
    assert (result["failure"]["mismatch"], result["failure"]["step"]) == ("miscounted", 1)
    assert (result["culprit"]["kind"], result["culprit"]["ranks"]) == ("link", [1, 3])


def test_a_frozen_rank_is_blamed_and_not_its_links(run):
    fault = {"kind": "freeze", "rank": 2, "step": 1}
    result = run(**soft("deepep-ll", 2, 2, faults=[fault], deadlines={"step": "2s"}))
    assert result.finding == ("stall", [2])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_nics_own_end_is_blamed_on_nobody(cluster, tmp_path, number):
    hit = []

    def hit_the_nic(progress):
        if progress.steps and not hit:
            children = psutil.Process().children(recursive=True)
            hit.extend(one for one in children if "stress.softnic" in " ".join(one.cmdline()))
            os.kill(hit[0].pid, number)

    endless = soft("deepep-ll", 2, 2, workload={"steps": 10**6}, deadlines={"step": "2s"})
    options = Options(out=str(tmp_path))
    result = run_scenario(scenario(**endless), options, cluster, Interrupt(), hit_the_nic)
    assert (result["verdict"], result["failure"], result["culprit"]) == ("inconclusive", None, None)
    assert result["reason"].startswith("the soft NIC failed")
    assert not hit[0].is_running()


@pytest.mark.alone
def test_too_little_memory_is_inconclusive(run):
    too_large = soft("deepep-ll", 2, 4, backend_options={"num_rdma_bytes": "30GiB"})
    result = run(**too_large)
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
    assert "too little memory" in result["reason"]


@pytest.mark.alone
def test_incident_001_gives_deepeps_own_forwarder_line_and_names_the_link(cluster, tmp_path):
    on_gpu("deepep")
    incident, options = load_scenario("incident-001-kernels"), Options(out=str(tmp_path))
    result = Result(run_scenario(incident, options, cluster, Interrupt()))
    assert result["verdict"] == "pass", result["reason"]
    line = "forwarder timeout (RDMA meta), channel: 4, RDMA: 0, nvl: 4, src RDMA lane: 1"
    assert line in result.log(4)
    assert result.rows("failures", rank=4, kind="launch_failure")
    for culprit in (result["culprit"], result["soft_nic"]["culprit_without_queues"]):
        assert (culprit["kind"], culprit["ranks"]) == ("link", [4, 12])


def test_deepeps_own_internode_and_low_latency_tests_pass():
    folder = os.environ.get("DEEPEP_TESTS")
    if not folder:
        pytest.skip("needs DEEPEP_TESTS, the folder with the installed DeepEP's test_internode.py")
    program = [sys.executable, "-m", "tests.softnic.deepep_own_tests", folder]
    done = subprocess.run(program, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "The soft NIC delivered" in done.stdout

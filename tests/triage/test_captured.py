"""Lines that DeepEP and PyTorch printed on a Hopper GPU, in runs with a known fault."""

import pytest
from stress.triage.diagnosis import triage

HOST_TIMEOUT = "DeepEP error: CPU recv timeout\nRuntimeError: DeepEP error: CPU recv timeout\n"
TRAP = "torch.AcceleratorError: CUDA error: unspecified launch failure\n"
ILLEGAL = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered\n"
NO_IBGDA = "src/host/transport/transport.cpp:nvshmemi_transport_init:282: init failed for transport: IBGDA\n"


def barrier(rank, absent):
    line = "DeepEP timeout check failed: rank = {}, thread = {}, value = {})\n"
    return "".join(line.format(rank, peer, 1024 * (peer == absent)) for peer in range(4))


def receive(rank, *sources):
    line = (
        "Warning: DeepEP timeout for dispatch receive, rank {}, local_expert_idx 0, src_rank {}\n"
    )
    return NO_IBGDA + "".join(line.format(rank, source) for source in sources)


@pytest.fixture
def run_logs(tmp_path):
    def triaged(*texts):
        for rank, text in enumerate(texts):
            (tmp_path / f"rank-{rank}.log").write_text(text)
        found = triage(tmp_path)
        return found.failure and found.failure.kind, [s.ranks for s in found.suspects]

    return triaged


def test_a_rank_whose_gpu_faulted_reports_a_timeout_like_its_victims(run_logs):
    logs = [barrier(rank, 2) * (rank != 2) + HOST_TIMEOUT + TRAP for rank in range(4)]
    assert run_logs(*logs) == ("launch_failure", [[2]])


def test_a_rank_that_hung(run_logs):
    assert run_logs(barrier(0, 1) + HOST_TIMEOUT + TRAP, "") == ("ep_timeout", [[1]])


def test_low_latency_ranks_name_healthy_peers_too(run_logs):
    logs = [receive(0, 1), receive(1, 3, 2, 0), NO_IBGDA + ILLEGAL, receive(3, 0, 1)]
    assert run_logs(*logs) == ("illegal_address", [[2]])


def test_one_node_runs_without_ibgda(run_logs):
    assert run_logs(NO_IBGDA, NO_IBGDA) == (None, [])


def test_the_elastic_barrier_names_nobody(run_logs):
    line = "DeepEP NVLink barrier timeout, tag: 2, nvl: 0, thread: 0, status: 0, signal: 1, phase: 0, target: 2, counter: 33\n"
    assert run_logs(line + TRAP, "") == ("ep_timeout", [])


def test_a_nodes_log_under_a_ranks_name_is_not_one_rank(run_logs):
    assert run_logs("", barrier(0, 3) + barrier(1, 3)) == ("ep_timeout", [])

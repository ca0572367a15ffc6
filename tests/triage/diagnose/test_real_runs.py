"""Lines that DeepEP and PyTorch printed on a Hopper GPU, in runs with a known fault."""

import pytest
from stress.triage.diagnose.diagnosis import triage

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


def gin(node, gpu, tag=8):
    line = "DeepEP Gin barrier timeout, tag: {}, scaleout: {}, scaleup: {}, thread: {}, signal: 5, target: 6\n"
    return line.format(tag, node, gpu, 1 - node)


def test_a_rank_in_its_nodes_barrier_is_not_blamed_for_a_neighbours_stalled_queue(run_logs):
    inside = "DeepEP NVLink barrier timeout, tag: 7, nvl: 0, thread: 0, status: 3, signal: 1, phase: 1, target: 0, counter: 8\n"
    starved = "DeepEP hybrid dispatch (forwarding) timeout, scale-out: 0, scale-up: 1, channel: 3, lane: 1, old scale-out tail: 0, scale-out tail: (0, 0)\n"
    assert run_logs(inside, starved, gin(1, 0), gin(1, 1)) == ("ep_timeout", [])


def test_nor_is_a_rank_blamed_that_waits_for_its_nodes_counts(run_logs):
    starved = "DeepEP hybrid notify (scale-out expert reduction) timeout, scale-out: 1, scale-up: 0, thread: 0, wait scale-out: 0, decoded: -1\n"
    inside = "DeepEP hybrid notify (scale-up reduction) timeout,scale-out: 1/2, scale-up: 1/2, thread: 2, status: 1 | 36, expected: 2\n"
    assert run_logs(gin(0, 0), gin(0, 1), starved, inside) == ("ep_timeout", [])


def test_the_ranks_own_logs_give_the_size_of_a_node(run_logs):
    assert run_logs(gin(0, 0), "", gin(1, 0), gin(1, 1)) == ("ep_timeout", [[1]])
    assert run_logs(gin(0, 0), gin(0, 1), gin(1, 0), "") == ("ep_timeout", [[3]])


def test_one_lost_low_latency_flag_points_at_the_rank_that_never_got_it(run_logs):
    behind = receive(0, 3).replace("dispatch", "combine")
    assert run_logs(behind, *(receive(rank, 0) for rank in (1, 2, 3))) == ("ep_timeout", [[0]])

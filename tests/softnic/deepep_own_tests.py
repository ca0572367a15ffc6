"""Calls DeepEP's own test functions on 2 x 8 ranks over the soft NIC.

python -m tests.softnic.deepep_own_tests FOLDER, where FOLDER has DeepEP's test_internode.py.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import secrets
import signal
import sys
import tempfile

import torch
import torch.distributed as dist

from stress.machine.processes import signal_on_parent_death
from stress.markers.board import Board
from stress.softnic.port import soft_port
from stress.softnic.process import Question
from stress.targets.reports import Launch
from stress.targets.synthetic.nic_process import NicProcess
from tests.running import scenario

RANKS, SMS, HIDDEN, EXPERTS, LOW_LATENCY_TOKENS = 16, 24, 2048, 32, 128
SCENARIO = scenario(backend="deepep", topology={"nodes": 2, "ranks_per_node": 8, "rdma": "soft"})
TIMEOUT_S = 240


class ChecksDone(Exception):
    """The low-latency test has no switch to leave its benchmarks out."""


def stop_at_the_benchmarks(*arguments, **keywords):
    raise ChecksDone


def gather_through_the_host(output, tensor, group):
    parts = [torch.empty_like(tensor, device="cpu") for _ in range(RANKS)]
    dist.all_gather(parts, tensor.cpu(), group)
    output.copy_(torch.stack(parts))


def run_rank(rank, nic, rendezvous):
    signal_on_parent_death(signal.SIGKILL)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    dist.all_gather_into_tensor = gather_through_the_host
    torch.set_default_dtype(torch.bfloat16)
    torch.cuda.set_device(0)
    group = dist.group.WORLD
    with soft_port(SCENARIO, rank, nic, Board.create(RANKS).fd):
        import deep_ep

        sizes = {"num_nvl_bytes": 2**29, "num_rdma_bytes": 2**28, "num_qps_per_rank": SMS}
        buffer = deep_ep.Buffer(group, low_latency_mode=True, explicitly_destroy=True, **sizes)
    import test_internode
    import test_low_latency

    torch.set_default_device("cuda")
    torch.manual_seed(rank)
    # It times the layout kernel, which checks nothing.
    test_internode.bench = lambda *arguments: (0.0,)
    shape = argparse.Namespace(
        num_tokens=4096, hidden=HIDDEN, num_topk_groups=2, num_topk=8, num_experts=256
    )
    test_internode.test_main(shape, SMS, rank % 8, 8, RANKS, 2, rank, buffer, group, True)
    # Sixteen ranks' caches would fill the card.
    torch.cuda.empty_cache()
    buffer.clean_low_latency_buffer(LOW_LATENCY_TOKENS, HIDDEN, EXPERTS)
    test_low_latency.bench = stop_at_the_benchmarks
    try:
        test_low_latency.test_main(
            LOW_LATENCY_TOKENS, HIDDEN, EXPERTS, 8, rank, RANKS, group, buffer
        )
    except ChecksDone:
        buffer.destroy()
    else:
        sys.exit("the low-latency test did not come to its benchmarks")


def main(folder):
    sys.path.insert(0, folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    name, fork = f"epstress-test-{secrets.token_hex(8)}", multiprocessing.get_context("fork")
    signal.alarm(TIMEOUT_S)
    nic = NicProcess(SCENARIO, name, Launch(env={}, defaults={}))
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            fork.Process(target=run_rank, args=(rank, name, f"{scratch}/rendezvous"), daemon=True)
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        while running := [one.sentinel for one in ranks if one.exitcode is None]:
            multiprocessing.connection.wait(running)
            assert not any(one.exitcode for one in ranks)
    status = nic.ask(Question(with_counters=True))
    nic.close()
    assert not any(one.exitcode for one in ranks)
    assert (status.problem, status.malformed) == (None, [])
    delivered = sum(queue.received for queue in status.counters.queues)
    print(f"The soft NIC delivered {delivered:,} requests.")


if __name__ == "__main__":
    main(sys.argv[1])

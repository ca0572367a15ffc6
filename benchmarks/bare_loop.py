"""A scenario's dispatch and combine alone: pre-built inputs, no checks, no markers, no Ray."""

import multiprocessing
import os
import socket
import time

from stress.targets.synthetic.rank.job import Job


class BareLoop:
    """Its ranks stay up, and idle, between measurements."""

    def __init__(self, scenario):
        ranks = scenario.topology.ranks
        listener = socket.create_server(("127.0.0.1", 0), backlog=ranks)
        job = job_of(scenario, listener)
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            arguments = (job, rank, listener if rank == 0 else None, theirs)
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_rank, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
        self.steps_per_s(3)

    def steps_per_s(self, steps):
        for pipe in self._pipes:
            pipe.send(steps)
        return steps / max(pipe.recv() for pipe in self._pipes)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def job_of(scenario, listener):
    return Job(
        scenario=scenario,
        node=0,
        num_hosts=1,
        ranks_before=0,
        ranks_on_host=scenario.topology.ranks,
        master=listener.getsockname(),
    )


def keep_to_loopback():
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo")


def _rank(job, rank, listener, pipe):
    keep_to_loopback()
    import torch

    step, wait = _build(job, rank, listener and listener.fileno())
    while steps := pipe.recv():
        torch.distributed.barrier()
        wait()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        pipe.send(time.perf_counter() - began)


def _build(job, rank, listener_fd):
    import torch

    from stress.backends.protocol import Batch
    from stress.markers.board import Board
    from stress.targets.synthetic.rank.connect import connect
    from stress.targets.synthetic.rank.recipe import Recipe
    from stress.targets.synthetic.rank.work import blank_batch

    scenario, recipe = job.scenario, Recipe(job.scenario)
    board = Board.create(scenario.topology.ranks)
    exchange = connect(job, rank, board, listener_fd, (), lambda facts: None)
    blank = blank_batch(exchange, scenario.tokens[rank])
    keys = recipe.keys(0, recipe.ids_of(rank))
    experts = torch.from_numpy(recipe.experts(keys, recipe.round_at(0, 0)))
    batch = Batch(blank.x, blank.scales, experts.to(blank.topk_idx), blank.topk_weights)
    received = exchange.dispatch(batch)()
    rows = torch.ones_like(received.x, dtype=torch.bfloat16)
    exchange.combine(rows, batch, received)()

    def step():
        for _ in range(scenario.model.layers):
            exchange.combine(rows, batch, exchange.dispatch(batch)())()

    if not exchange.needs_gpu:
        return step, lambda: None
    if not scenario.workload.cuda_graph:
        return step, torch.cuda.synchronize
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    # The graph holds only addresses, so `step` keeps its buffers alive.
    return lambda alive=step: graph.replay(), torch.cuda.synchronize

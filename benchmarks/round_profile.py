"""Where a checked round's time goes on the GPU, in the shapes of overhead.py.

python benchmarks/round_profile.py deepep-ll --set model.dtype=fp8

Beside each of our kernels stand the bytes that it must read and write, and how long they take at
the rate of a large copy on the same card.
"""

import socket

import click
import torch
from bare_loop import job_of, keep_to_loopback
from overhead import SCENARIOS, scenario_of
from torch.profiler import ProfilerActivity, profile

from stress.markers import position as at
from stress.markers.board import Board
from stress.targets.synthetic.rank.connect import connect
from stress.targets.synthetic.rank.device_work import DeviceWork
from stress.targets.synthetic.rank.injector import Injector
from stress.targets.synthetic.rank.recipe import Recipe
from stress.targets.synthetic.rank.rounds import Rounds

CALLS = 200


def kernel_times_us(call):
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    averages = profiled.key_averages()
    return {one.key: one.device_time_total / CALLS for one in averages if one.device_time_total}


def copied_bytes_per_us():
    """Reads and writes together, of buffers that no cache holds."""
    source, target = torch.empty(2, 2**28, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / sum(kernel_times_us(lambda: target.copy_(source)).values())


def traffic_bytes(scenario, exchange):
    model, tokens = scenario.model, scenario.tokens[0]
    rows = tokens * (model.num_topk if exchange.layout == "expert" else 1)
    bf16, wire = 2 * model.hidden, (1 if model.is_fp8 else 2) * model.hidden
    sent = tokens * (bf16 if exchange.casts_to_fp8 else wire)
    return {
        "prepare": sent,
        "experts": rows * (wire + bf16),
        "verify": sent + (tokens + rows) * bf16,
    }


@click.command(help=__doc__)
@click.argument("backend", type=click.Choice([name for name in SCENARIOS if name != "gloo"]))
@click.option("--set", "overrides", multiple=True)
def main(backend, overrides):
    keep_to_loopback()
    scenario, listener = scenario_of(backend, overrides), socket.create_server(("127.0.0.1", 0))
    board, mismatches = Board.create(1), []
    exchange = connect(job_of(scenario, listener), 0, board, listener.detach(), (), lambda _: None)
    work = DeviceWork(Recipe(scenario), exchange, board, mismatches.append, 1)
    rounds = Rounds(exchange, work, Injector(scenario, 0, board), overlap=False)
    work.mark_stage(at.pack(at.Stage.STEPS))
    rounds.step(1, checked=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        rounds.step(1, checked=True, replayed=True)
    times, rate = kernel_times_us(graph.replay), copied_bytes_per_us()
    work.drain()
    if mismatches:
        raise click.ClickException(mismatches[0]["message"])
    for name, size in traffic_bytes(scenario, exchange).items():
        floor = f"{size / 1e6:4.1f} MB, or {size / rate:4.1f} us at {rate / 1e6:.2f} TB/s"
        print(f"{name:12} {times.pop(name):5.1f} us   {floor}")
    print(f"{backend:12} {sum(times.values()):5.1f} us")


if __name__ == "__main__":
    main()

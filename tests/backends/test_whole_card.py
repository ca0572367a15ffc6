"""These need the GPU to themselves: they fill it, measure it or run it at full speed."""

from pathlib import Path

import pytest
import torch

from stress.machine.gpus import read_gpus
from stress.markers.board import Slot
from tests.gpu import DEEPEP, on_gpu
from tests.running import scenario
from tests.targets.synthetic.reference import Bench

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
ONE_RANK = {"ranks_per_node": 1}
MODEL = {"hidden": 7168, "num_experts": 32, "num_topk": 8, "layers": 1}
ROW_BITS = {"bf16": 16 * 7168, "fp8": 8 * (7168 + 224)}


def used_bytes():
    return sum(gpu.memory_used_bytes for gpu in read_gpus().devices)


@pytest.mark.parametrize("backend", DEEPEP)
@pytest.mark.parametrize(("kind", "cuda_graph"), [("freeze", False), ("hang", True)])
def test_memory_is_back_after_a_stall(run, backend, kind, cuda_graph):
    before, files = used_bytes(), set(Path("/dev/shm").iterdir())
    faults = [{"kind": kind, "rank": 3, "step": 1}]
    changes = on_gpu(backend, workload={"cuda_graph": cuda_graph}, faults=faults)
    assert run(**changes, deadlines={"step": "1s"}).finding == ("stall", [3])
    assert used_bytes() <= before
    assert set(Path("/dev/shm").iterdir()) <= files


def test_a_full_card_is_blamed_on_the_rank_that_filled_it(run):
    before = used_bytes()
    faults = [{"kind": "fill_memory", "rank": 1, "step": 3}]
    result = run(**on_gpu("deepep-ll", faults=faults, workload={"tokens_per_rank": 128}))
    assert result.finding == ("out_of_memory", [1])
    assert used_bytes() <= before


@pytest.mark.parametrize(("dtype", "bit"), [("bf16", 70_001), ("fp8", 31_337)])
def test_one_bit_in_one_of_100_000_rounds_is_caught_and_located(run, dtype, bit):
    fault = {"kind": "corrupt", "side": "received", "rank": 0, "step": 99_990, "bit": bit}
    workload = {"steps": 100_000, "tokens_per_rank": 128, "cuda_graph": True}
    model = {**MODEL, "dtype": dtype}
    result = run(
        **on_gpu("deepep-ll", topology=ONE_RANK, model=model, workload=workload, faults=[fault])
    )
    failure = result["failure"]
    assert result.finding == ("wrong_result", [0])
    assert (failure["step"], failure["bit"], failure["buffer"]) == (99_990, bit, "received")
    assert result["checks"]["batches"] >= 99_990
    assert result.rows("ranks")[0]["marker_overruns"] == 0


@pytest.mark.parametrize("dtype", ROW_BITS)
def test_a_bit_is_located_wherever_it_is_in_the_row(dtype):
    """The whole stamp, both ends, every scale, and bits in between at a stride prime to 8."""
    from stress.targets.synthetic.rank import kernel_state

    made = scenario(
        topology={"nodes": 1}, model={**MODEL, "dtype": dtype}, workload={"tokens_per_rank": 1}
    )
    bench = Bench(made, "cuda", True, "expert")
    (_, expert), work = bench.arrivals()[0], bench.work
    received, total = bench.received(bench.arrivals()), ROW_BITS[dtype]
    bits = sorted({*range(512), *range(512, total, 97), *range(total - 8 * 240, total)})
    work.prepare(0, 0)
    for bit in bits:
        flip(received, expert, bit)
        work.experts(0, 0, received, True)
        work.flush()
        flip(received, expert, bit)
        work.drain()
        # Each check tells only its first mismatch, so the slate is wiped between bits.
        work._shared["state"][[kernel_state.CLAIMED.value, kernel_state.MISMATCHES.value]] = 0
        bench.board.slots[Slot.PROGRESS] &= ~31
        bench.board.slots[Slot.REPORTED_MISMATCHES] = 0
        work._shared["seen"].fill_(-1)
    assert [found["bit"] for found in bench.found] == bits


def flip(received, expert, bit):
    row = received.x[expert, 0].view(torch.uint8)
    if bit // 8 < len(row):
        row[bit // 8] ^= 1 << bit % 8
    else:
        scale, bit = divmod(bit - 8 * len(row), 32)
        received.scales.view(torch.int32)[expert, 0, scale] ^= (1 << bit) - (bit == 31) * 2**32

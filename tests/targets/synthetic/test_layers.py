"""With recorded loads, each layer sends and checks its rows by its own routing."""

import os

import pytest
import torch

from tests.running import scenario
from tests.targets.synthetic.reference import Bench, host_clock

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.mark.parametrize(
    "kind", ["numpy", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_layer_has_its_own_hot_experts(kind, monkeypatch):
    if kind == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("this process compiles the kernels for its GPU")
        monkeypatch.setattr("stress.targets.synthetic.rank.kernel_state.now_ns", host_clock)
    loads = [[1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0, 0]]
    made = scenario(
        model={"num_experts": 8, "num_topk": 2, "layers": 2},
        workload={"tokens_per_rank": 2, "routing": {"kind": "recorded", "loads": loads}},
    )
    bench = Bench(made, "cuda" if kind == "gpu" else "cpu", kind != "numpy")
    for bench.layer, hot, arrivals in ((0, {0, 1}, 0), (1, {2, 3}, 8)):
        assert len(bench.arrivals()) == arrivals
        batch, _ = bench.round()
        assert set(batch.topk_idx.flatten().tolist()) == hot
    assert bench.found == []
    bench.round(bench.received(bench.arrivals()[1:]))
    assert len(bench.found) == 1

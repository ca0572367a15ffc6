"""Preset `vllm-0.36`, beside the older `vllm`."""

import pytest

from stress.limits import predict
from stress.scenario.loading import dump_scenario, parse_scenario
from stress.traffic.plan import Plan
from stress.traffic.scheduler import GroupBatch
from tests.running import merged, scenario
from tests.targets.synthetic.shapes import only_requests


def made_of(changes=None, **scheduler):
    requests = only_requests({"prompt": 3000}, **{"preset": "vllm-0.36", **scheduler})
    return scenario(**merged(requests, changes or {}))


@pytest.mark.parametrize(
    ("overlap", "buckets", "prefill", "tokens", "padded"),
    [
        ("none", None, True, (9, 3, 0, 0), (16,) * 4),
        ("none", None, True, (257, 3, 0, 0), (272,) * 4),
        ("none", None, True, (513, 3, 0, 0), (513, 3, 1, 1)),
        ("none", [], False, (40, 32, 33, 34), (40, 32, 33, 34)),
        ("two_batch", [], False, (40, 32, 33, 34), (40,) * 4),
        ("two_batch", [], False, (40, 31, 33, 34), (40, 31, 33, 34)),
        ("two_batch", None, True, (900, 512, 600, 700), (900,) * 4),
        ("two_batch", None, True, (900, 511, 600, 700), (900, 511, 600, 700)),
    ],
)
def test_it_pads_only_for_a_graph_or_for_microbatches(overlap, buckets, prefill, tokens, padded):
    made = made_of({"workload": {"overlap": overlap}}, graph_buckets=buckets)
    batches = [
        GroupBatch(prefills=((0, count),)) if prefill and count else GroupBatch((5,) * count)
        for count in tokens
    ]
    assert Plan(made).step_of(0, batches).padded == padded


@pytest.mark.parametrize(
    ("backend", "scheduler", "chunk", "capacity"),
    [
        ("deepep-ll", {}, 256, 256),
        ("deepep-ll", {"attention_tp": 2}, 256, 256),
        ("deepep-ll", {"attention_tp": 4}, 8192, 8192),
        ("deepep-ll", {"prefill_chunk": 100}, 100, 100),
        ("deepep-v2", {"attention_tp": 2}, 8192, 8192),
        ("deepep-ll", {"preset": "vllm", "attention_tp": 2}, 8192, 4096),
    ],
)
def test_the_buffer_holds_a_whole_chunk(backend, scheduler, chunk, capacity):
    made = made_of({"backend": backend}, **scheduler)
    for one in (made, parse_scenario(dump_scenario(made), "stored")):
        assert (one.sizes.prefill_chunk, one.capacity) == (chunk, capacity)
    assert "capacity" not in [violation.limit for violation in predict(made)]


def test_the_buckets_step_by_16_from_256_and_end_at_the_chunk():
    assert made_of().sizes.buckets[-19:] == (240, 248, *range(256, 513, 16))
    assert made_of(prefill_chunk=20).sizes.buckets == (1, 2, 4, 8, 16, 20)
    assert 264 in made_of(preset="vllm").sizes.buckets

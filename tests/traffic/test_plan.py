"""The plan: its invariants for any scheduler, and the engines' rules on small examples."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stress.markers.load import Load
from stress.scenario.loading import dump_scenario, parse_scenario
from stress.traffic.arrivals import arrivals
from stress.traffic.plan import Plan, Step
from stress.traffic.scheduler import GroupBatch
from tests.running import scenario
from tests.targets.synthetic.shapes import only_requests

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
SCHEDULERS = st.fixed_dictionaries(
    {
        "preset": st.sampled_from(["vllm", "sglang"]),
        "attention_tp": st.sampled_from([1, 2, 4]),
        "max_num_seqs": st.integers(1, 9),
        "prefill_chunk": st.integers(1, 70),
        "kv_tokens": st.integers(60, 400),
    },
    optional={
        "padding": st.sampled_from(["max", "sum", "auto"]),
        "mixed_batches": st.booleans(),
        "idle_batch": st.sampled_from(["dummy", "empty"]),
        "graph_buckets": st.lists(st.integers(1, 99), max_size=3),
    },
)
LENGTHS = {"prompt": {"kind": "uniform", "max": 50}, "output": {"kind": "uniform", "max": 6}}


def made_of(requests, faults=(), seed=0, **scheduler):
    return scenario(**only_requests(requests, **scheduler), faults=list(faults), seed=seed)


def steps_of(made, count):
    return list(itertools.islice(Plan(made), count))


@SEEDED
@given(SCHEDULERS, st.floats(0.01, 9), st.integers(0, 99))
def test_every_token_runs_once_within_the_limits(scheduler, rate, seed):
    made = made_of({"rate": rate, "count": 14, **LENGTHS}, seed=seed, **scheduler)
    plan, requests = Plan(made), list(arrivals(made))
    prefilled, decoded = Counter(), Counter()
    while plan.finished < 14:
        step = next(plan)
        assert any(batch.tokens for batch in step.batches)
        assert max(plan.rank_tokens(step)) <= max(made.tokens)
        for group, (batch, padded) in enumerate(zip(step.batches, step.padded, strict=True)):
            assert plan.broken_rule(step, group) is None
            assert batch.tokens <= padded and padded % scheduler["attention_tp"] == 0
            assert batch.requests <= scheduler["max_num_seqs"]
            assert sum(batch.decodes) + sum(map(sum, batch.prefills)) <= batch.kv_tokens
            assert batch.kv_tokens <= scheduler["kv_tokens"]
            assert sum(new for _, new in batch.prefills) <= scheduler["prefill_chunk"]
            prefilled.update(at for done, new in batch.prefills for at in range(done, done + new))
            decoded.update(batch.decodes)
    assert prefilled == Counter(at for one in requests for at in range(one.prompt))
    assert decoded == Counter(one.prompt + n for one in requests for n in range(1, one.output))
    assert not any(batch.kv_tokens for batch in next(plan).batches)


@settings(SEEDED, max_examples=15)
@given(SCHEDULERS, st.integers(0, 99))
def test_the_plan_is_a_function_of_the_resolved_scenario_and_its_seed(scheduler, seed):
    made, other = (made_of({"rate": 3, **LENGTHS}, seed=n, **scheduler) for n in (seed, seed + 1))
    assert steps_of(made, 30) == steps_of(parse_scenario(dump_scenario(made), "again"), 30)
    assert list(itertools.islice(arrivals(made), 9)) != list(itertools.islice(arrivals(other), 9))


def decoding(*counts):
    return [GroupBatch(decodes=(5,) * count) for count in counts]


PREFILLING = [GroupBatch(prefills=((0, 9),)), *decoding(3, 0, 0)]


@pytest.mark.parametrize(
    ("scheduler", "batches", "padded"),
    [
        ({}, decoding(9, 3, 0, 0), (16,) * 4),
        ({}, [GroupBatch(prefills=((0, 513),)), *decoding(3, 0, 0)], (513,) * 4),
        ({"padding": "sum"}, PREFILLING, (9, 3, 1, 1)),
        ({"preset": "sglang"}, PREFILLING, (9, 3, 0, 0)),
        ({"preset": "sglang"}, decoding(9, 3, 0, 0), (12,) * 4),
        ({"preset": "sglang", "graph_buckets": []}, decoding(6, 6, 0, 0), (6, 6, 0, 0)),
        ({"preset": "sglang", "graph_buckets": []}, decoding(6, 6, 1, 0), (6,) * 4),
        ({"preset": "sglang", "attention_tp": 2}, PREFILLING[:2], (10, 4)),
    ],
)
def test_padding_follows_the_engines(scheduler, batches, padded):
    assert Plan(made_of({"rate": 0}, **scheduler)).step_of(0, batches).padded == padded


def test_sglang_divides_its_chunk_and_decodes_nothing_while_it_prefills():
    fault = {"kind": "long_context", "rank": 0, "step": 1, "tokens": 3000}
    requests = {"burst": {"size": 1}, "prompt": 5, "output": 9}
    vllm, sglang = (
        [step.batches[0] for step in steps_of(made_of(requests, [fault], preset=preset), 3)]
        for preset in ("vllm", "sglang")
    )
    assert (vllm[1].decodes, vllm[1].prefills, vllm[1].faults) == ((6,), ((0, 3000),), (0,))
    assert [(b.decodes, b.prefills) for b in sglang[1:]] == [
        ((), ((0, 2048),)),
        ((), ((2048, 952),)),
    ]


@pytest.mark.parametrize(("tokens", "broken"), [(512, False), (513, True)])
def test_the_old_dummy_rule_breaks_one_token_over_max_num_seqs(tokens, broken):
    fault = {"kind": "long_context", "rank": 0, "tokens": tokens}
    plan = Plan(made_of({"rate": 0}, [fault], max_num_seqs=512, dummy_requests="padded"))
    step = next(plan)
    assert [bool(plan.broken_rule(step, group)) for group in range(4)] == [False, *[broken] * 3]


@pytest.mark.parametrize(
    ("batch", "padded", "rule"),
    [
        (GroupBatch(decodes=(1,) * 5), (8, 8), "max_num_seqs"),
        (GroupBatch(prefills=((0, 17),)), (18, 18), "prefill_chunk"),
        (GroupBatch(decodes=(1,), kv_tokens=101), (2, 2), "kv_tokens"),
        (GroupBatch(decodes=(1,) * 3), (2, 2), "its padded size"),
        (GroupBatch(decodes=(1,)), (3, 3), "do not divide"),
        (GroupBatch(decodes=(1,)), (2, 4), "and another to 4"),
    ],
)
def test_each_invariant_can_fail(batch, padded, rule):
    made = made_of({"rate": 0}, attention_tp=2, max_num_seqs=4, prefill_chunk=16, kv_tokens=100)
    assert rule in Plan(made).broken_rule(Step(0, (batch, batch), padded, None), 0)


def test_arrivals_have_their_rate_lengths_and_bursts():
    prompt = {"kind": "lognormal", "median": 500, "sigma": 0.5, "max": 1000}
    drawn = np.array(
        [r[:2] for r in arrivals(made_of({"rate": 4, "count": 4000, "prompt": prompt}))]
    )
    assert drawn[-1, 0] == pytest.approx(1000, rel=0.06)
    assert (np.median(drawn[:, 1]), drawn[:, 1].max()) == (pytest.approx(500, rel=0.04), 1000)
    bursts = arrivals(made_of({"burst": {"size": 2, "every": 7}, "count": 5}))
    assert [request.arrival for request in bursts] == [0, 0, 7, 7, 14]


def test_the_ladder_straddles_powers_of_two_and_the_int32_limit():
    requests = {"prompt": {"kind": "ladder", "min": 65_000, "max": 100_000}, "count": 9}
    made = scenario(workload={"tokens_per_rank": None, "requests": requests})
    rungs = [65_000, 65_535, 65_536, 65_537, 87_381, 87_382, 87_383, 100_000, 65_000]
    assert [request.prompt for request in arrivals(made)] == rungs


@SEEDED
@given(st.lists(st.integers(0, 2**48), min_size=6, max_size=6))
def test_a_load_survives_its_marker(parts):
    value = Load(*parts).pack()
    assert 0 <= value < 2**63
    assert Load.unpack(value) == pytest.approx(parts, rel=0.02, abs=1)

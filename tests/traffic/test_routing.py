import numpy as np
import pytest

from stress.traffic.routing import draw_pool
from tests.running import scenario

MODEL = {"num_experts": 64, "num_topk": 4, "groups": 8, "topk_groups": 2}


def pool(seed=0, model=MODEL, **routing):
    drawn = draw_pool(scenario(seed=seed, model=model, workload={"routing": routing}))
    assert all(len(set(row)) == 4 for row in drawn.experts.tolist())
    return drawn


def shares(drawn, parts):
    counts = np.bincount(drawn.experts.ravel(), minlength=drawn.num_experts)
    return counts.reshape(parts, -1).sum(axis=1) / counts.sum()


def test_uniform_is_even_and_follows_the_seed():
    assert shares(pool(kind="uniform"), 64) == pytest.approx(1 / 64, rel=0.25)
    assert np.array_equal(pool(kind="uniform").experts, pool(kind="uniform").experts)
    assert not np.array_equal(pool(kind="uniform").experts, pool(1, kind="uniform").experts)


def test_zipf_first_choices_follow_the_power_law():
    first = np.sort(np.bincount(pool(kind="zipf", alpha=1.2).experts[:, 0]))[::-1]
    weights = np.arange(1, 65) ** -1.2
    assert first[:3] / first.sum() == pytest.approx(weights[:3] / weights.sum(), rel=0.15)


@pytest.mark.parametrize(
    ("routing", "parts", "hot"),
    [
        ({"kind": "hot_rank", "rank": 2}, 4, 2),
        ({"kind": "hot_node", "node": 1}, 2, 1),
        ({"kind": "hot_experts", "experts": list(range(48, 64))}, 4, 3),
    ],
)
def test_the_hot_part_gets_its_share(routing, parts, hot):
    assert shares(pool(**routing, share=0.8), parts)[hot] == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize(
    "routing", [{"kind": "group_limited"}, {"kind": "zipf", "group_limited": True}]
)
def test_group_limited_tokens_stay_in_their_groups(routing):
    assert max(len(set(row)) for row in (pool(**routing).experts // 8).tolist()) == 2


def test_the_hot_spot_moves_one_rank_at_a_time():
    drawn = pool(kind="moving_hotspot", every=3)
    assert shares(drawn, 4).argmax() == 0
    assert [drawn.shift(step) // 16 for step in (0, 2, 3, 6, 11, 12)] == [0, 0, 1, 2, 3, 0]


def test_redundant_experts_take_load_off_the_busiest():
    spread = pool(model={**MODEL, "redundant_experts": 8}, kind="zipf")
    assert shares(spread, 72)[64:].min() > 0
    assert shares(spread, 72).max() < shares(pool(kind="zipf"), 64).max() / 1.5

"""The expert maps of EPLB, on drawn loads."""

import numpy as np
import pytest

from stress.traffic.placement import balanced_map, first_map, sources, to_physical
from tests.running import scenario


@pytest.mark.parametrize(
    ("experts", "redundant", "per_rank"), [(16, 0, 4), (64, 16, 10), (9, 2, 3)]
)
def test_every_map_holds_every_expert_and_can_be_filled_from_the_last(experts, redundant, per_rank):
    rng = np.random.default_rng(experts)
    old = first_map(scenario(model={"num_experts": experts, "redundant_experts": redundant}).model)
    choices = np.stack([rng.permutation(experts)[:4] for _ in range(2048)])[None]
    for loads in (np.zeros(experts, int), *rng.zipf(1.5, (20, experts))):
        new = balanced_map(loads, old, per_rank)
        assert (len(new), set(new)) == (len(old), set(range(experts)))
        source = sources(old, new, per_rank)
        assert (old[source] == new).all()
        for slot in np.flatnonzero(source // per_rank != np.arange(len(new)) // per_rank):
            assert (new == new[slot]).sum() > 1 or new[slot] not in old[slot - slot % per_rank :][
                :per_rank
            ]
        slots = to_physical(choices, new)
        assert (new[slots] == choices).all()
        assert set(slots.ravel()) == set(range(len(new)))
        old = new


def test_the_busiest_expert_gets_the_copies_and_the_ranks_come_out_even():
    old = np.array([0, 1, 2, 3, 0, 1], np.int32)
    new = balanced_map(np.array([10, 10, 90, 10]), old, per_rank=2)
    assert new.tolist() == [0, 2, 2, 1, 2, 3]

"""The row checks when token counts and the layout change from step to step."""

import numpy as np
import pytest
import torch

from stress.markers import position as at
from stress.markers.board import Slot
from stress.markers.position import Point, Stage
from stress.markers.ring import RingReader
from tests.targets.synthetic.test_checks import bench  # noqa: F401

STEPS = [
    ("token", (6, 6, 6, 6)),
    ("expert", (1, 0, 2, 0)),
    ("token", (0, 5, 0, 1)),
    ("expert", (2, 6, 1, 3)),
]


def reshape(made, layout, tokens):
    made.by_expert = layout == "expert"
    made.work.reshape(made._exchange(made.scenario, None), tokens)


@pytest.fixture
def made(bench):  # noqa: F811
    return bench(dtype="fp8", tokens=(6, 6, 6, 6), hidden=128)


def test_each_step_is_checked_by_its_own_counts(made):
    due = np.zeros(4, int)
    for layout, tokens in STEPS:
        reshape(made, layout, tokens)
        due += np.bincount([token.rank for token, _ in made.arrivals()], minlength=4)
        own = made.tokens(1)
        batch, _ = made.round()
        assert batch.topk_idx.tolist() == [token.experts for token in own]
        assert len(batch.x) == tokens[1]
    assert (made.found, made.board.slots[Slot.CHECKED_BATCHES]) == ([], len(STEPS))
    assert made.board.peers["rows"].tolist() == due.tolist()


@pytest.mark.parametrize("layout", ["token", "expert"])
@pytest.mark.parametrize(
    ("planned", "sent"), [((2, 2, 2, 2), (2, 2, 2, 6)), ((2, 2, 2, 6), (2, 2, 2, 2))]
)
def test_rows_by_the_counts_of_another_step_are_caught(made, layout, planned, sent):
    reshape(made, layout, sent)
    received = made.received(made.arrivals())
    reshape(made, layout, planned)
    made.round(received)
    (found,) = made.found
    assert (found["buffer"], found["sender"]) == ("received", 3)
    assert found["mismatch"] == ("lost" if planned > sent else "unplanned")


def test_the_last_token_of_a_smaller_batch_is_checked(made):
    reshape(made, "token", (1, 3, 1, 1))
    combined = made.combined()
    combined.view(torch.int16)[2, 100] ^= 1 << 14
    made.round(combined=combined)
    assert [(found["buffer"], found["token"]) for found in made.found] == [("combined", 2)]


def test_a_marker_of_attention_carries_its_value(made):
    made.work.mark_now(1, Point.ATTENTION_ENTER, 2**59 + 5)
    made.work.drain()
    rings = (made.board.host_ring, made.board.device_ring)
    position, _, value = np.concatenate([RingReader(ring).drain() for ring in rings])[-1]
    assert (position, value) == (at.pack(Stage.STEPS, 0, 1, Point.ATTENTION_ENTER), 2**59 + 5)

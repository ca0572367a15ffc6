"""The checks on packed UE8M0 scales, and on a library that sorts each row's experts."""

import pytest
import torch

from stress.errors import BadInput
from stress.limits import predict
from tests.running import scenario
from tests.targets.synthetic.test_checks import LAYOUTS, bench, first_row, only  # noqa: F401

HIDDEN = 1536
UE8M0 = {"dtype": "fp8-ue8m0", "hidden": HIDDEN}


@pytest.fixture
def make(bench):  # noqa: F811
    return bench


def test_packed_scales_are_sent_as_exponent_bytes(make):
    made = make(**UE8M0)
    tokens = made.tokens(made.rank)
    batch, _ = made.round()
    assert (batch.scales.dtype, batch.scales.shape) == (torch.int32, (4, 3))
    scales = 2.0 ** (batch.scales.cpu().view(torch.uint8).float() - 127)
    assert torch.equal(scales, torch.stack([token.scales for token in tokens]))
    assert made.found == []


def test_a_library_that_casts_gets_the_scales_only_by_rounding_up(make):
    made = make("expert", **UE8M0)
    due = torch.stack([token.scales for token in made.tokens(made.rank)])
    batch, _ = made.round()
    exact = batch.x.float().cpu().view(4, -1, 128).abs().amax(dim=2) / 448
    assert torch.equal(2 ** exact.log2().ceil(), due)
    assert (exact != due).any()
    assert made.found == []


@LAYOUTS
@pytest.mark.parametrize(("scale", "bit"), [(0, 0), (11, 7)])
def test_a_flipped_bit_of_a_packed_scale_is_located(make, layout, scale, bit):
    made = make(layout, **UE8M0)
    received = made.received(made.arrivals())
    flip = torch.zeros(HIDDEN // 128, dtype=torch.uint8)
    flip[scale] = 1 << bit
    first_row(made, received.scales)[1].bitwise_xor_(flip.view(torch.int32).to(made.device))
    made.round(received)
    assert only(made)["bit"] == 8 * (HIDDEN + scale) + bit
    assert only(made)["message"].endswith(f"in scale {scale}")


def test_ue8m0_needs_whole_words_and_a_back_end_that_takes_it():
    assert scenario(model=UE8M0).row_bytes == (1548, 3072)
    assert predict(scenario(model=UE8M0)) == []
    (crossed,) = predict(scenario(model=UE8M0, backend="examples.gather_backend:Gather"))
    assert (crossed.field, crossed.fix) == ("model.dtype", "use fp8")
    with pytest.raises(BadInput, match="multiple of 512"):
        scenario(model={**UE8M0, "hidden": 640})


def test_sorted_experts_are_clean_only_from_a_library_that_says_it_sorts(make):
    sorting, keeping = make("sorted"), make("token")
    received = sorting.received(sorting.arrivals())
    sorting.round(received)
    keeping.round(received)
    assert sorting.found == []
    assert "has topk_idx" in only(keeping)["message"]


@pytest.mark.parametrize("part", ["topk_idx", "topk_weights"])
def test_a_wrong_expert_or_weight_in_a_sorted_row_is_caught(make, part):
    made = make("sorted")
    received = made.received(made.arrivals())
    getattr(received, part)[0, 0] += 1
    made.round(received)
    assert f"has {part}" in only(made)["message"]

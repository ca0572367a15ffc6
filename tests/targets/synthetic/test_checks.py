"""The checks, in NumPy and as kernels, against the plain reference and against planted errors.

With no GPU the kernels run in Triton's interpreter.
"""

import dataclasses
import os

import numpy as np
import pytest
import torch

from stress.markers import position as at
from stress.markers.board import Slot
from stress.markers.position import Point, Stage
from stress.markers.ring import RingReader
from stress.targets.synthetic.rank.mismatches import Check
from tests.running import scenario
from tests.targets.synthetic.reference import Bench, host_clock

HIDDEN = 256
LAYOUTS = pytest.mark.parametrize("layout", ["token", "expert"])
DTYPES = pytest.mark.parametrize("dtype", ["bf16", "fp8"])
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=["numpy", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request, monkeypatch):
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("this process compiles the kernels for its GPU")
        monkeypatch.setattr("stress.targets.synthetic.rank.kernel_state.now_ns", host_clock)

    def make(
        layout="token", dtype="bf16", tokens=(3, 4, 0, 2), hidden=HIDDEN, rebalance=None, **options
    ):
        routing = {"kind": "moving_hotspot", "every": 1, "share": 0.4}
        made = scenario(
            seed=3,
            model={"hidden": hidden, "dtype": dtype, "num_experts": 8, "num_topk": 3, "layers": 1},
            workload={"tokens_per_rank": list(tokens), "routing": routing, "rebalance": rebalance},
        )
        device = "cuda" if request.param == "gpu" else "cpu"
        return Bench(made, device, request.param != "numpy", layout, **options)

    return make


def only(bench):
    assert len(bench.found) == 1, bench.found
    return bench.found[0]


def first_row(bench, tensor):
    """The first arrival, and its row in a tensor that is laid out like `received.x`."""
    token, expert = bench.arrivals()[0]
    return token, tensor[expert, 0] if bench.by_expert else tensor[0]


@LAYOUTS
@pytest.mark.parametrize(("dtype", "hidden"), [("bf16", 48), ("bf16", 8224), ("fp8", 384)])
def test_payload_and_experts_match_the_reference(bench, layout, dtype, hidden):
    bench = bench(layout, dtype, hidden=hidden)
    due_from = np.zeros(4, int)
    for _ in range(2):
        tokens, arrivals = bench.tokens(bench.rank), bench.arrivals()
        batch, rows = bench.round()
        values = torch.stack([token.values for token in tokens])
        scales = torch.stack([token.scales for token in tokens])
        if dtype == "fp8" and layout == "expert":
            values *= scales.repeat_interleave(128, dim=1)
            assert torch.equal(values.view(4, -1, 128).abs().amax(dim=2) * (1 / 448), scales)
        elif dtype == "fp8":
            assert torch.equal(batch.scales.cpu(), scales)
        assert torch.equal(batch.x.float().cpu(), values)
        assert batch.topk_idx.tolist() == [token.experts for token in tokens]
        assert batch.topk_weights.tolist() == [token.weights for token in tokens]
        taken = [0] * len(bench.local)
        for token, expert in arrivals:
            if layout == "expert":
                gain = bench.recipe.gains[bench.local[expert]]
                seen, due = rows[expert, taken[expert]], token.values.sign() * gain
            else:
                seen, due = rows[taken[0]], bench.addend(token, bench.rank)
            assert torch.equal(seen.float().cpu(), due)
            taken[expert] += 1
            due_from[token.rank] += 1
    assert bench.found == []
    assert bench.board.slots[Slot.CHECKED_BATCHES] == 2
    assert bench.board.peers["rows"].tolist() == due_from.tolist() != [0] * 4


def test_markers_say_the_step_and_the_rows(bench):
    bench = bench()
    rows = [len(bench.arrivals(step)) for step in range(2)]
    bench.round()
    bench.round()
    rings = (bench.board.host_ring, bench.board.device_ring)
    markers = np.concatenate([RingReader(ring).drain() for ring in rings])
    due = [(at.pack(Stage.STEPS), -1)]
    for step in range(2):
        due.append((at.pack(Stage.STEPS, step, 0, Point.EXPERTS_ENTER), -1))
        due.append((at.pack(Stage.STEPS, step, 0, Point.EXPERTS_EXIT), rows[step]))
    assert [(position, max(-1, value)) for position, _, value in markers.tolist()] == due
    assert bench.board.slots[Slot.PROGRESS] == at.pack(Stage.STEPS, 2)


def test_more_markers_than_a_launch_takes_are_all_written_across_the_rings_end(bench, monkeypatch):
    monkeypatch.setattr("stress.markers.board.DEVICE_RING_RECORDS", 64)
    monkeypatch.setattr("stress.targets.synthetic.rank.device_work.DEVICE_RING_RECORDS", 64)
    bench = bench()
    readers = [RingReader(ring) for ring in (bench.board.host_ring, bench.board.device_ring)]
    for layer in (0, 1, at.LAYER_MASK):
        for point in Point:
            bench.work.mark(layer, point)
        bench.work.drain()
        markers = np.concatenate([reader.drain() for reader in readers])[-len(Point) :]
        assert markers[:, 0].tolist() == [at.pack(Stage.STEPS, 0, layer, point) for point in Point]
        assert (np.diff(markers[:, 1]) >= 0).all()


@pytest.mark.parametrize("check", [Check.LOST, Check.RECEIVED, Check.COUNT])
def test_a_wrong_arrival_is_on_the_board_before_combine_can_hang(bench, check):
    bench = bench()
    arrivals = bench.arrivals()
    wrong = {Check.LOST: arrivals[1:], Check.RECEIVED: [arrivals[0], *arrivals]}
    received = bench.received(wrong.get(check, arrivals))
    received.expert_totals[-1] += 1
    bench.work.prepare(0, 0)
    bench.work.experts(0, 0, received, True)
    bench.work.flush()
    if bench.device.type == "cuda":
        torch.cuda.synchronize()
    slots = bench.board.slots
    flags = slots[Slot.PROGRESS] & at.POINT_MASK | slots[Slot.REPORTED_MISMATCHES]
    assert flags == 1 << check


@LAYOUTS
def test_ranks_with_no_tokens_and_no_rows_are_clean(bench, layout):
    bench = bench(layout, tokens=(0, 0, 0, 0))
    bench.round()
    assert (bench.found, bench.board.slots[Slot.CHECKED_BATCHES]) == ([], 1)


@LAYOUTS
@DTYPES
@pytest.mark.parametrize("bit", [0, 45, 87, 255, 256, 8 * HIDDEN - 1])
def test_one_flipped_bit_is_located(bench, layout, dtype, bit):
    bench = bench(layout, dtype)
    received = bench.received(bench.arrivals())
    token, row = first_row(bench, received.x)
    row.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    bench.round(received)
    found = only(bench)
    assert (found["buffer"], found["mismatch"], found["bit"]) == ("received", "altered", bit)
    assert (found["sender"], found["token"], found["row"]) == (token.rank, token.index, 0)


@LAYOUTS
def test_a_wrong_scale_is_located(bench, layout):
    bench = bench(layout, "fp8")
    received = bench.received(bench.arrivals())
    first_row(bench, received.scales)[1][1] *= -1
    bench.round(received)
    assert only(bench)["bit"] == 8 * HIDDEN + 63


@pytest.mark.parametrize("name", ["topk_idx", "topk_weights"])
def test_wrong_routing_that_travels_with_a_row_is_found(bench, name):
    bench = bench()
    received = bench.received(bench.arrivals())
    getattr(received, name)[0, received.topk_idx[0].argmax()] += 1
    bench.round(received)
    assert name in only(bench)["message"]


@pytest.mark.parametrize(("expert", "error"), [(0, 2**14), (1, -1)])
def test_a_wrong_count_for_an_expert_is_found(bench, expert, error):
    bench = bench()
    arrivals = bench.arrivals()
    received = bench.received(arrivals)
    received.expert_totals[expert:] += error
    bench.round(received)
    found, named = only(bench), bench.local[expert]
    assert (found["buffer"], found["mismatch"]) == ("received", "miscounted")
    assert (found["phase"], found["row"], found.get("sender")) == ("dispatch", None, None)
    due = sum(named in token.experts for token, _ in arrivals)
    said = f"dispatch reported a count of {due + error} for expert {named}, and delivered {due}"
    assert found["message"] == said


@LAYOUTS
@pytest.mark.parametrize("reported", [-1, -(2**32)])
def test_a_negative_count_is_found_where_no_row_is_due(bench, layout, reported):
    bench = bench(layout, tokens=(0, 0, 0, 0))
    received = bench.received([])
    counts = received.counts.long()
    counts[-1] = reported
    bench.round(dataclasses.replace(received, counts=counts))
    whose = f" for expert {bench.local[-1]}" if layout == "expert" else ""
    said = f"dispatch reported a count of {reported}{whose}, and delivered 0"
    assert (only(bench)["mismatch"], only(bench)["message"]) == ("miscounted", said)


@LAYOUTS
@pytest.mark.parametrize("excess", [0, 1])
def test_a_count_beyond_a_full_buffer_is_found(bench, layout, excess):
    bench = bench(layout)
    received = bench.received(bench.arrivals())
    room, fullest = int(received.counts.max()), int(received.counts.argmax())
    rows = [
        name for name in ("x", "topk_idx", "topk_weights") if getattr(received, name) is not None
    ]
    cut = {name: getattr(received, name)[..., :room, :].contiguous() for name in rows}
    received.counts[fullest] += excess
    bench.round(dataclasses.replace(received, **cut))
    whose = f" for expert {bench.local[fullest]}" if layout == "expert" else ""
    said = f"dispatch reported a count of {room + 1}{whose}, and delivered {room}"
    assert [found["message"] for found in bench.found] == [said] * excess


def test_counts_on_the_host_are_held_against_every_valid_row_and_no_other(bench):
    bench = bench(tokens=(220, 1, 220, 220), hidden=32)
    received = bench.received(bench.arrivals())
    # The kernel reads 1,024 choices at once, and the rows beyond the valid ones name expert 0.
    assert 1024 < 3 * int(received.counts) < received.topk_idx.numel()
    bench.round(dataclasses.replace(received, expert_totals=received.expert_totals.cpu().int()))
    assert bench.found == []


@pytest.mark.parametrize("totals", [[3, 7], torch.tensor([3.0, 7.0]), torch.tensor([3, 7, 7])])
def test_totals_of_another_form_are_refused_by_name(bench, totals):
    bench = bench()
    received = dataclasses.replace(bench.received(bench.arrivals()), expert_totals=totals)
    with pytest.raises(ValueError, match="the back end's expert_totals"):
        bench.round(received)


@LAYOUTS
@pytest.mark.parametrize("error", [-0.5, float("nan")])
def test_counts_that_are_not_integers_are_refused_by_name(bench, layout, error):
    bench = bench(layout)
    received = bench.received(bench.arrivals())
    with pytest.raises(ValueError, match=r"the back end's counts is .*, not integers"):
        bench.round(dataclasses.replace(received, counts=received.counts + error))


@LAYOUTS
@pytest.mark.parametrize("how", ["lost", "doubled", "stale", "misrouted", "garbled"])
def test_each_way_for_a_row_to_go_wrong_has_its_name(bench, layout, how):
    bench = bench(layout)
    bench.round()
    arrivals = bench.arrivals()
    everyone = [token for rank in range(4) for token in bench.tokens(rank)]
    stranger = next(token for token in everyone if not set(token.experts) & set(bench.local))
    odd = {"stale": bench.arrivals(0)[0], "misrouted": (stranger, 0)}.get(how, arrivals[0])
    received = bench.received(arrivals[1:] if how == "lost" else [odd, *arrivals])
    if how == "garbled":
        first_row(bench, received.x)[1].zero_()
    bench.round(received)
    found = only(bench)
    assert (found["mismatch"], found["step"], found["phase"]) == (how, 1, "dispatch")
    assert found.get("sender") == (None if how == "garbled" else odd[0].rank)


@LAYOUTS
def test_a_doubled_row_does_not_hide_a_lost_one(bench, layout):
    bench = bench(layout)
    arrivals = bench.arrivals()
    bench.round(bench.received([arrivals[1], *arrivals[1:]]))
    assert only(bench)["mismatch"] == "doubled"


@DTYPES
@pytest.mark.parametrize(("how", "factor"), [("lost", -1), ("doubled", 1), ("stale", -1)])
def test_a_wrong_addend_names_its_rank(bench, dtype, how, factor):
    bench = bench(dtype=dtype)
    bench.round()
    token, old = bench.tokens(bench.rank)[2], bench.tokens(bench.rank, 0)[2]
    sender = token.experts[0] // 2
    combined = bench.combined()
    change = factor * bench.addend(token, sender) + (how == "stale") * 5 * old.values.sign()
    combined[2] += change.to(combined)
    bench.round(combined=combined)
    found = only(bench)
    assert (found["buffer"], found["mismatch"], found["token"]) == ("combined", how, 2)
    assert sender in found["senders"]


@DTYPES
@pytest.mark.parametrize(
    ("source", "how"),
    [
        ("scaled", "altered"),
        ("negated", "altered"),
        ("constant", "altered"),
        ("another token", "misrouted"),
        ("another rank's earlier token", "stale"),
    ],
)
def test_an_addend_is_stale_only_if_an_earlier_round_had_it(bench, dtype, source, how):
    bench = bench(dtype=dtype)
    bench.round()
    token, other = bench.tokens(bench.rank)[2:4]
    sender = token.experts[0] // 2
    due = bench.addend(token, sender)
    seen = {
        "scaled": due * 0.75,
        "negated": -due,
        "constant": torch.full_like(due, 3),
        "another token": 3 * other.values.sign(),
        "another rank's earlier token": 3 * bench.tokens(0, 0)[1].values.sign(),
    }[source]
    combined = bench.combined()
    combined[2] = (combined[2].float().cpu() - due + seen).to(combined)
    bench.round(combined=combined)
    assert only(bench)["mismatch"] == how
    assert sender in only(bench)["senders"]


def test_a_row_of_a_later_round_is_not_called_stale(bench):
    bench = bench()
    bench.round(bench.received([bench.arrivals(1)[0], *bench.arrivals()]))
    assert only(bench)["mismatch"] == "misrouted" and "a later round" in only(bench)["message"]


@pytest.mark.parametrize("bit", [0, 15, 16 * 7 + 3, 16 * HIDDEN - 16])
def test_every_bit_of_the_combined_output_is_checked(bench, bit):
    bench = bench()
    combined = bench.combined()
    combined[3].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    bench.round(combined=combined)
    assert (only(bench)["bit"], only(bench)["row"]) == (bit, 3)


@LAYOUTS
@DTYPES
@pytest.mark.parametrize("buffer", ["sent", "expert_output"])
def test_a_sender_notices_that_its_own_buffer_changed(bench, layout, dtype, buffer):
    bench = bench(layout, dtype)

    def meddle(batch, rows):
        (batch.x[0] if buffer == "sent" else first_row(bench, rows)[1]).view(torch.uint8)[99] ^= 4

    bench.round(meddle=meddle)
    found = only(bench)
    assert (found["buffer"], found["sender"], found["row"]) == (buffer, bench.rank, 0)
    assert found.get("bit") == (99 * 8 + 2 if buffer == "sent" else None)


def test_a_masked_rank_is_accounted_for(bench):
    bench = bench("expert", masked=(0, 3))
    for _ in range(2):
        bench.round()
    assert bench.found == []
    bench.masked = (0,)
    combined, bench.masked = bench.combined(), (0, 3)
    bench.round(combined=combined)
    assert only(bench)["buffer"] == "combined"

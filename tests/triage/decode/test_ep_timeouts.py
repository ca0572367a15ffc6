import pytest
from stress.triage.decode.ep_timeouts import GroupLayout, parse
from stress.triage.decode.rank_output import awaited_ranks, classify_line

V1 = "channel: 3, RDMA: 2, nvl: 5"  # printed by rank 21
V2 = "scale-out: 2/3, scale-up: 1/4"  # printed by rank 9
V2_BARE = "scale-out: 2, scale-up: 1"

# fmt: off
FORMATS = [
    (f"dispatch RDMA sender timeout, {V1}, dst RDMA lane: 1, head: 0, tail: 128", 21, 13),
    ("RDMA sender coordinator timeout, channel: 3, IB: 2, nvl 5, dst IB: 0, tail: 4, remaining: 9", 21, 5),
    ("RDMA sender coordinator timeout, channel: 3, IB: 2, nvl 5, dst IB: 1, tail: 4, remaining: 0", 21, None),
    (f"dispatch forwarder timeout (RDMA meta), {V1}, src RDMA lane: 3, dst NVL: 2, meta: 0, 0, 0, 0", 21, 29),
    (f"dispatch forwarder timeout (NVL check), {V1}, dst NVL: 2, head: 1, tail: 9", 21, 18),
    (f"dispatch forwarder timeout (RDMA check), {V1}, dst NVL: 2, src RDMA lane: 0, head: 4, tail: 4, expected: 7", 21, 5),
    (f"dispatch forwarder timeout (RDMA check), {V1}, dst NVL: 2, src RDMA lane: 1, head: 4, tail: 4, expected: 0", 21, None),
    (f"dispatch NVL receiver timeout, {V1}, src RDMA: 0, src nvl: 7, start: 0, end: 0", 21, 23),
    (f"dispatch NVL receiver timeout, {V1}, src NVL: 1, head: 8, tail: 8", 21, 17),
    (f"combine NVL sender timeout, {V1}, dst NVL: 0, RDMA lane: 1, head: 1, tail: 2, start: 3, end: 4", 21, 16),
    (f"combine NVL sender timeout, {V1}, dst NVL: 0, RDMA lane: 1, head: 1, tail: 2, start: 4, end: 4", 21, None),
    (f"combine forwarder (RDMA check) timeout, {V1}, dst RDMA: 1, head: 0, tail: 128, chunked: 16", 21, 13),
    (f"combine forwarder (NVL check) timeout, {V1}, src NVL: 3, dst RDMA: 1, tail: 0, waiting: 2, total: 9, sub: 0, large: 1, expected: 0", 21, 19),
    (f"combine RDMA receiver timeout, {V1}, src RDMA: 0, tail: 0, waiting: 7, expect: 1", 21, 5),
    ("timeout for dispatch senders, rank 3, responsible_channel = 2", 3, None),
    ("timeout for dispatch receivers, rank 3, responsible_channel = 2, tokens remained: 5", 3, None),
    ("timeout for combine senders, rank 3, responsible_channel = 2", 3, None),
    ("timeout for combine receivers, rank 3, responsible_channel = 2, expect = 1", 3, None),
    ("timeout check failed: rank = 1, thread = 3, value = 1024)", 1, 3),
    ("timeout check failed: rank = 1, thread = 2, value = 0)", 1, None),
    ("timeout check failed: rank = 1, thread = 2, value = -1024)", 1, None),
    ("timeout for barrier, rank 30, dst_rank 2", 30, 2),
    ("timeout for dispatch receive, rank 30, local_expert_idx 1, src_rank 12", 30, 12),
    ("timeout for combine receive, rank 30, local_expert_idx 1, src_rank 0", 30, 0),
    ("NVLink barrier timeout, tag: 2, nvl: 3, thread: 0, status: 0, signal: 3, phase: 0, target: 4, counter: 9", 3, None),
    ("Gin barrier timeout, tag: 6, scaleout: 2, scaleup: 1, thread: 0, signal: 4, target: 5", 9, 1),
    ("Gin barrier timeout, tag: 2, scaleout: 1, scaleup: 9, thread: 6, signal: 4, target: 5", 9, 6),
    ("notify (GPU reduction) timeout, rank: 9/12, thread: 4, status: 1 | 2, expected: 3", 9, None),
    ("notify timeout, rank: 9, thread: 11, count: -1", 9, 11),
    ("notify timeout, rank: 9, thread: 21, count: -1", 9, 2),
    (f"hybrid notify (GPU reduction) timeout, {V2}, thread: 2, status: 1 | 2, expected: 3", 9, None),
    (f"hybrid notify (scale-out rank reduction) timeout, {V2_BARE}, thread: 3, wait scale-out: 1, decoded: -1", 9, 5),
    (f"hybrid notify (scale-out expert reduction) timeout, {V2_BARE}, thread: 3, wait scale-out: 0, decoded: -1", 9, 1),
    (f"hybrid notify (scale-up reduction) timeout,{V2}, thread: 2, status: 1 | 2, expected: 3", 9, None),
    (f"hybrid dispatch (forwarding) timeout, {V2_BARE}, channel: 0, lane: 1, old scale-out tail: 6, scale-out tail: (0, 6)", 9, 5),
    (f"hybrid dispatch (forwarding) timeout, {V2_BARE}, channel: 0, lane: 1, old scale-out tail: 6, scale-out tail: (1, 6)", 9, None),
    (f"hybrid dispatch (forwarding) timeout, {V2_BARE}, channel: 0, lane: 1, old scale-out tail: 6, scale-out tail: (0, 8)", 9, None),
    (f"combine (scale-up wait) timeout, {V2}, channel: 0, lane: 3, recv: 8, tail: 8 (wait=1)", 9, 11),
    (f"combine (scale-up wait) timeout, {V2}, channel: 0, lane: 3, recv: 8, tail: 8 (wait=0)", 9, None),
    (f"combine (scale-up wait) timeout, {V2}, channel: 0, lane: 3, recv: 7, tail: 8 (wait=1)", 9, None),
    (f"combine (scale-out wait all) timeout, {V2}, channel: 0, lane: 0, signal: 0, expected: 4294967296", 9, 1),
    ("PP send timeout, recv buffer is full", None, None),
    ("PP recv timeout, recv buffer is empty", None, None),
    ("error: CPU recv timeout", None, None),
    ("error: timeout (dispatch CPU)", None, None),
]
# fmt: on


def waits(line):
    layout = GroupLayout(scale_up=4, ranks=12, experts=48)
    return [(w.printer, w.awaited) for w in (t.decode(layout) for t in parse(line))]


@pytest.mark.parametrize(("text", "printer", "awaited"), FORMATS)
def test_every_format(text, printer, awaited):
    assert classify_line(f"DeepEP {text}") == "ep_timeout"
    assert (waits(f"DeepEP {text}") or [(None, None)]) == [(printer, awaited)]


@pytest.mark.parametrize(("text", "printer", "awaited"), FORMATS)
def test_a_line_cut_between_fields_never_names_another_rank(text, printer, awaited):
    for end in (at for at, char in enumerate(text) if char in " ,"):
        if "/" not in text[end:]:
            for found in waits(f"DeepEP {text[:end]}"):
                assert found in [(printer, awaited), (printer, None), (None, None)]


def test_fields_may_move_and_new_ones_appear():
    line = "DeepEP dispatch NVL receiver timeout, RDMA: 1, nvl: 2, sm id: 4, src_nvl=3, channel: 0"
    assert waits(line) == [(10, 11)]


@pytest.mark.parametrize("glued", ["7%|##   | 7/100", "2026-01-02 03:04:05 INFO", "12:30:01 x"])
def test_digits_glued_to_the_last_field_name_nobody(glued):
    assert waits(f"DeepEP timeout for barrier, rank 3, dst_rank 1{glued}") == [(3, None)]


def test_two_messages_on_one_line():
    line = "DeepEP timeout for barrier, rank 3, dst_Warning: DeepEP timeout for barrier, rank 4, dst_rank 1"
    assert waits(line) == [(3, None), (4, 1)]


def test_a_live_run_places_node_local_ranks_on_the_printers_node():
    line = "DeepEP timeout check failed: rank = 1, thread = 3, value = {})"
    assert awaited_ranks(line.format(1024), 17, 8) == [19]
    assert awaited_ranks(line.format(0), 17, 8) == []


def test_an_expert_slot_is_not_taken_for_a_rank():
    line = "DeepEP notify timeout, rank: 0, thread: 21, count: -1"
    assert awaited_ranks(line, 0, 4) == []
    assert awaited_ranks(line, 0, 4, num_ranks=4, num_experts=32) == [2]

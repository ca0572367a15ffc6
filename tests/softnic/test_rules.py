"""What each fault does to the requests on the soft NIC, and what it leaves alone."""

import numpy as np
import pytest

from tests.softnic.bench import PASS_S, Bench, add32, write

FROM_0_TO_2 = {"from_rank": 0, "to_rank": 2}


def with_fault(engine, kind, topology=None, **keys):
    bench = Bench(engine, faults=[{"kind": kind, **keys}], topology=topology or {})
    bench.heaps[0, :1024] = 0xAA
    return bench


def test_a_drop_loses_one_matching_request_which_still_completes(engine):
    bench = with_fault(engine, "rdma_drop", **FROM_0_TO_2, qps=[1, 2], op="write")
    for qp in range(3):
        bench.post(
            0, 2, qp, add32(4096 + 4 * qp, 1), write(0, 64 * qp, 16), write(0, 64 * qp + 16, 16)
        )
    bench.post(0, 3, 1, write(0, 0, 16))
    bench.run(3)
    assert bench.heaps[2, :192:16].tolist() == [0xAA, 0xAA, 0, 0, 0, 0xAA, 0, 0, 0xAA, 0xAA, 0, 0]
    assert [bench.word(2, 4096 + 4 * qp) for qp in range(3)] == [1, 1, 1]
    assert bench.heaps[3, 0] == 0xAA
    assert bench.completion(0, 2, 1)[0] == 2
    assert [bench.counters(0, 2, qp).received for qp in range(3)] == [3, 2, 3]
    assert bench.fabric.rules[0].has_acted
    assert bench.fabric.rules[0].is_over


@pytest.mark.parametrize(("after", "count"), [(0, 1), (0, 7), (3, 2), (11, 5)])
def test_a_count_holds_over_all_queue_pairs_together(engine, after, count):
    bench = with_fault(engine, "rdma_drop", **FROM_0_TO_2, after=after, count=count)
    for qp, requests in enumerate((1, 9, 0, 10)):
        bench.post(0, 2, qp, *[add32(0, 1)] * requests)
    bench.run(12)
    assert bench.word(2, 0) == 20 - count


def test_the_requests_that_are_to_pass_first_do(engine):
    bench = with_fault(engine, "rdma_drop", **FROM_0_TO_2, after=2)
    bench.post(0, 2, 0, *(add32(0, 2**bit) for bit in range(4)))
    bench.run(5)
    assert bench.word(2, 0) == 0b1011


def test_with_a_duration_everything_is_lost_from_the_first_request_until_it_is_over(engine):
    bench = with_fault(engine, "rdma_drop", **FROM_0_TO_2, duration=10.5 * PASS_S)
    bench.run(50)
    assert not bench.fabric.rules[0].has_acted
    bench.post(0, 2, 0, *[add32(0, 1)] * 5)
    bench.run(15)
    bench.post(0, 2, 0, add32(0, 100))
    bench.run()
    assert bench.word(2, 0) == 100


@pytest.mark.parametrize(("size", "offset"), [(256, 0), (72, 4), (7, 1)])
def test_corruption_flips_one_bit_and_the_checksums_show_it(engine, size, offset):
    bench = with_fault(engine, "rdma_corrupt", **FROM_0_TO_2, count=2)
    for start in (0, 512, 1024):
        bench.post(0, 2, 0, write(0, start + offset, size))
    bench.run(4)
    for start, flipped in ((0, [814 % (8 * size)]), (512, [814 % (8 * size)]), (1024, [])):
        changes = bench.heaps[2, start + offset :][:size] ^ 0xAA
        assert np.flatnonzero(np.unpackbits(changes, bitorder="little")).tolist() == flipped
    assert (bench.heaps[0, :1024] == 0xAA).all()
    assert bench.counters(0, 2, 0).altered


def test_an_atomic_can_be_corrupted(engine):
    bench = with_fault(engine, "rdma_corrupt", **FROM_0_TO_2, op="atomic", bit=3)
    bench.post(0, 2, 0, write(0, 64, 16), add32(0, 1))
    bench.run(3)
    assert (bench.word(2, 0), bench.heaps[2, 64]) == (9, 0xAA)


def test_a_stall_keeps_back_all_that_follows_and_then_delivers_it(engine):
    bench = with_fault(engine, "rdma_stall", **FROM_0_TO_2, op="atomic", duration=10.5 * PASS_S)
    bench.post(0, 2, 0, write(0, 64, 16), add32(0, 1), write(0, 128, 16))
    bench.post(2, 0, 0, add32(2048, 1))
    bench.run(10)
    assert (bench.heaps[2, 64], bench.word(2, 0), bench.heaps[2, 128]) == (0xAA, 0, 0)
    assert bench.word(0, 2048) == 1
    assert bench.counters(0, 2, 0).waiting == 2
    bench.run(2)
    assert (bench.word(2, 0), bench.heaps[2, 128]) == (1, 0xAA)
    assert bench.counters(0, 2, 0).blocked.seconds == pytest.approx(11 * PASS_S)


def test_a_stall_with_a_count_catches_that_many_queue_pairs(engine):
    bench = with_fault(engine, "rdma_stall", **FROM_0_TO_2, count=2)
    for qp in range(4):
        bench.post(0, 2, qp, add32(0, 2**qp))
    bench.run(5)
    assert bench.word(2, 0) == 0b1100


@pytest.mark.parametrize(
    ("keys", "cut"),
    [
        ({"link": [0, 1]}, {(0, 1), (1, 0)}),
        ({"link": [2, 0], "one_way": True}, {(2, 0)}),
        ({"node": 1}, {(0, 1), (1, 0), (1, 2), (2, 1)}),
    ],
)
def test_a_partition_cuts_its_links_and_their_ports_get_no_answer(engine, keys, cut):
    bench = with_fault(engine, "partition", {"nodes": 3, "ranks_per_node": 1}, **keys)
    pairs = [(a, b) for a in range(3) for b in range(3) if a != b]
    for source, target in pairs:
        bench.post(source, target, 0, add32(2048 + 4 * source, 1))
    bench.run(5)
    assert {(a, b) for a, b in pairs if not bench.word(b, 2048 + 4 * a)} == cut
    ports = bench.fabric.counters(bench.now_s).ports
    assert {port.rank for port in ports if port.unanswered.seconds} == {a for a, _ in cut}


def test_a_flap_delays_and_loses_nothing(engine):
    bench = with_fault(engine, "flap", link=[0, 1], down=3.5 * PASS_S, up=2 * PASS_S)
    arrived = []
    for _ in range(7):
        bench.post(0, 2, 0, add32(0, 1))
        bench.run()
        arrived.append(bench.word(2, 0))
    assert arrived == [0, 0, 0, 0, 5, 6, 6]

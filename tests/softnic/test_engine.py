"""The request decoder and the engine, compiled for the CPU from the source that the GPU runs."""

import random
import re

import numpy as np
import pytest

from stress.errors import CannotStart
from stress.softnic.build import NATIVE
from stress.softnic.queues import QUEUE, Flaw
from tests.softnic.bench import DEPTH, HEAP_BYTES, Bench, add32, add64, inline, nop, store64, write


@pytest.fixture
def bench(engine):
    bench = Bench(engine)
    bench.heaps[0] = np.random.default_rng(0).integers(1, 256, HEAP_BYTES)
    return bench


def test_python_and_the_engine_agree_on_the_record_and_the_flaws(engine):
    assert engine.queue_bytes() == QUEUE.itemsize
    record = re.search(r"struct Queue \{(.*?)\};", (NATIVE / "engine.h").read_text(), re.S)[1]
    assert tuple(re.findall(r"(\w+)(?:\[OPERATIONS\])?[,;]", record)) == QUEUE.names
    flaws = re.search(r"enum Flaw \{(.*?)\};", (NATIVE / "request.h").read_text(), re.S)[1]
    assert re.findall(r"^ +(\w+),", flaws, re.M)[1:] == [flaw.name for flaw in Flaw][1:]


@pytest.mark.parametrize(
    ("local", "remote", "size"), [(64, 1024, 4096), (4, 8, 72), (3, 5, 7), (0, 0, HEAP_BYTES)]
)
def test_a_write_copies_exactly_its_bytes(bench, local, remote, size):
    bench.post(0, 2, 1, write(local, remote, size))
    bench.run()
    due = np.zeros(HEAP_BYTES, np.uint8)
    due[remote : remote + size] = bench.heaps[0, local : local + size]
    assert np.array_equal(bench.heaps[2], due)
    assert not bench.heaps[[1, 3]].any()
    counted = bench.counters(0, 2, 1)
    assert (counted.sent, counted.received, counted.sent_bytes, counted.altered) == (
        1,
        1,
        size,
        False,
    )


def test_inline_data_and_atomics_arrive_in_host_order(bench):
    bench.post(0, 2, 0, inline(0, b"\1\2\3\4"), inline(8, b"12345678"))
    bench.post(0, 2, 0, add32(16, 7), add32(16, -9), add64(24, 2**40), add64(24, 1))
    bench.post(0, 2, 0, store64(32, 5), nop(), store64(32, 2**33), nop())
    bench.run()
    assert bench.heaps[2, :16].tobytes() == b"\1\2\3\4\0\0\0\0" + b"12345678"
    # A 32-bit add that goes below zero carries nothing into its neighbour.
    assert [bench.word(2, 16), bench.word(2, 20)] == [-2, 0]
    assert [bench.word(2, offset, np.int64) for offset in (24, 32)] == [2**40 + 1, 2**33]
    assert bench.completion(0, 2, 0) == (11, 0)


def test_the_ring_and_the_sixteen_bit_index_wrap(bench):
    first = 2**16 - 40
    bench.posted[0, 8] = bench.records["done"][8] = first
    for _ in range(3):
        bench.post(0, 2, 0, *[add32(0, 1)] * DEPTH)
        bench.run()
    assert bench.word(2, 0) == 3 * DEPTH
    assert bench.completion(0, 2, 0)[0] == (first + 3 * DEPTH - 1) % 2**16


def test_a_ring_of_completions_turns_its_owner_bit_with_each_lap(engine):
    bench = Bench(engine, completion_ring=True)
    for lap in range(3):
        bench.post(0, 2, 0, add64(0, 1))
        bench.run()
        assert bench.completion(0, 2, 0, entry=0) == (lap * DEPTH, lap % 2)
        assert bench.completion(0, 2, 0, entry=1)[1] == (0xFF if lap == 0 else 1 - lap % 2)
        bench.post(0, 2, 0, *[add64(0, 1)] * (DEPTH - 1))
        bench.run()


@pytest.mark.parametrize(
    ("request_", "wrong", "said"),
    [
        (write(0, HEAP_BYTES - 8, 16), {}, "writes 16 bytes at offset 65,528 of a heap of 65,536"),
        (write(0, 2**64 - 8, 16), {}, "writes 16 bytes at offset -8"),
        (write(HEAP_BYTES - 8, 0, 16), {}, "reads 16 bytes at offset 65,528"),
        (write(-16, 0, 16), {}, "reads 16 bytes at offset -16"),
        (add32(HEAP_BYTES, 1), {}, "writes 4 bytes at offset 65,536"),
        (add64(4, 1), {}, "misaligned offset 4"),
        (write(0, 0, 16), {"key": 4}, "the key of another rank"),
        (write(0, 0, 16), {"index": 65}, "does not have its slot's index"),
        (write(0, 0, 16), {"number": 3}, "another queue pair's number"),
        (write(0, 0, 16), {"opcode": 0x77}, "the opcode 0x77"),
        (write(0, 0, 16), {"size": 2}, "a size that does not fit"),
        (add32(0, 1), {"size": 3}, "a size that does not fit"),
        (inline(0, bytes(20)), {"size": 3}, "a size that does not fit"),
        (nop(), {"size": 0}, "a size that does not fit"),
    ],
)
def test_a_malformed_request_stops_its_queue_pair_and_writes_nothing(bench, request_, wrong, said):
    bench.post(0, 2, 0, add32(64, 1))
    bench.post(0, 2, 0, request_, **wrong)
    bench.post(0, 2, 0, add32(64, 1))
    bench.post(0, 2, 1, add32(128, 1))
    bench.run(3)
    ((sender, message),) = bench.fabric.malformed()
    assert sender == 0
    assert message.startswith("work request 1 on queue pair 0 from rank 0 to rank 2")
    assert said in message
    assert np.flatnonzero(bench.heaps[2]).tolist() == [64, 128]
    assert bench.word(2, 64) == 1


def test_more_requests_than_the_ring_holds_are_a_finding(bench):
    bench.post(0, 2, 0, *[add32(0, 1)] * (DEPTH + 1))
    bench.run()
    assert "more requests were posted than the ring's 64 slots" in bench.fabric.malformed()[0][1]


@pytest.mark.parametrize("wrong", [{"opcode": 0x10}, {"opcode": 0x09}, {"size": 4}])
def test_a_valid_request_that_is_not_implemented_is_no_finding_against_the_library(bench, wrong):
    bench.post(0, 2, 0, write(0, 0, 16), **wrong)
    with pytest.raises(CannotStart, match="does not implement"):
        bench.run()


def test_no_request_whatever_its_bytes_writes_outside_the_receivers_heap(engine):
    draw, delivered = random.Random(1), 0
    for _ in range(300):
        bench = Bench(engine)
        bench.heaps[0] = 1
        valid = draw.choice([write(0, HEAP_BYTES - 64, 64), add64(8, 1), inline(0, b"abcd")])
        bench.post(0, 2, 0, valid)
        bench.memory[0, bench.layout.addresses(0)["ring"][8] + draw.randrange(48)] = draw.randrange(
            256
        )
        try:
            bench.run()
        except CannotStart:
            continue
        assert (bench.heaps[0] == 1).all()
        assert not bench.heaps[[1, 3]].any()
        assert not (bench.fabric.malformed() and bench.heaps[2].any())
        delivered += bench.heaps[2].any()
    assert 30 < delivered < 270

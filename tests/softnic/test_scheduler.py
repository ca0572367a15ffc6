"""`rdma_schedule`: whatever it holds back, the delivery stays one that a real fabric could make."""

import itertools
import random

import pytest

from stress.markers import position as at
from stress.markers.position import Stage
from stress.softnic.holds import call_of, holds_of
from stress.softnic.scheduler import STUCK_PASSES
from tests.softnic.bench import PASS_S, PER_PEER, Bench, add32, in_call, soft, store64, write

PAIRS = [(0, 2), (2, 0), (1, 3), (3, 0)]
QUEUES = [(*pair, qp) for pair in PAIRS for qp in range(PER_PEER)]
SLOTS = 128


class Stream:
    """Numbered requests on one queue pair, each of which leaves a mark of its own."""

    def __init__(self, bench, index, carries_data):
        self.bench, self.queue, self.carries_data = bench, QUEUES[index], carries_data
        self.marks, self.last = 1024 * (index + 1), 1024 * (index + 2) - 8
        self.posted = 0

    def post(self, draw):
        mark = self.marks + 4 * self.posted
        self.posted += 1
        is_write = self.carries_data and draw.random() < 0.7
        request = write(0, mark, 4) if is_write else add32(mark, 1)
        self.bench.post(*self.queue, request, store64(self.last, self.posted))

    def arrived(self):
        """Holds the marks to be a gapless start of what was posted, each made once."""
        marks = self.bench.heaps[self.queue[1], self.marks :][: 4 * SLOTS].view("<i4").tolist()
        count = sum(map(bool, marks))
        assert marks == [1] * count + [0] * (SLOTS - count)
        assert self.bench.word(self.queue[1], self.last) == count <= self.posted
        return count


def play(engine, seed):
    """A job that waits for some of its requests, as a library does. Returns when each arrived."""
    bench = Bench(engine, seed=seed, rdma_schedule="adversarial")
    bench.heaps[:, 0] = 1
    draw = random.Random(seed)
    streams = [Stream(bench, index, queue[2] < 2) for index, queue in enumerate(QUEUES)]
    history, crossed_a_call = [], False
    for call in range(16):
        bench.positions = [in_call(call)] * bench.ranks
        crossed_a_call |= any(stream.arrived() < stream.posted for stream in streams)
        for stream in draw.choices(streams, k=12):
            if stream.posted - stream.arrived() < 16:
                stream.post(draw)
        awaited = [one for one in streams if one.carries_data or draw.random() < 0.1]
        began_s = bench.now_s
        while bench.now_s == began_s or any(one.arrived() < one.posted for one in awaited):
            bench.run()
            history.append([stream.arrived() for stream in streams])
            assert bench.now_s - began_s < bench.scenario.deadlines.step / 4
    bench.positions = [at.stage_exit(Stage.STEPS)] * bench.ranks
    bench.run()
    assert [stream.arrived() for stream in streams] == [stream.posted for stream in streams]
    assert bench.fabric.scheduler.num_acted
    return history, crossed_a_call


def test_a_legal_schedule_never_reorders_or_loses_within_a_queue_pair(engine):
    plays = [play(engine, seed) for seed in range(25)]
    assert sum(crossed_a_call for _, crossed_a_call in plays) > 20


def test_the_same_seed_gives_the_same_deliveries(engine):
    assert play(engine, 3) == play(engine, 3)


def test_the_holds_follow_from_the_seed_and_not_from_the_runs_length():
    def first(**changes):
        return list(itertools.islice(holds_of(soft(rdma_schedule="adversarial", **changes)), 200))

    holds = first(seed=1)
    assert holds == first(seed=1, workload={"steps": 1000}) != first(seed=2)
    calls = [call_of(hold, layers=2) for hold in holds]
    assert calls == sorted(calls)
    assert {hold.carrying for hold in holds} == {"data", "atomics", None}
    for key in ("qp", "from_rank", "to_rank", "passes"):
        assert {getattr(hold, key) is None for hold in holds} == {True, False}


def test_a_prompt_schedule_holds_nothing(engine):
    bench = Bench(engine)
    bench.post(0, 2, 3, add32(0, 1))
    bench.run()
    assert (bench.word(2, 0), bench.fabric.scheduler.num_acted) == (1, 0)


def test_a_hold_takes_only_its_own_calls_and_queue_pairs(engine):
    hold = {"step": 1, "phase": "combine", "from_rank": 0, "qp": PER_PEER + 1, "passes": 3}
    bench = Bench(engine, rdma_schedule=[hold])
    waited = {}
    for call, (source, target, qp) in itertools.product(
        (4, 5, 6), [(0, 2, 1), (0, 2, 2), (2, 0, 1)]
    ):
        bench.positions = [in_call(call)] * bench.ranks
        bench.post(source, target, qp, add32(0, 1))
        before, began_s = bench.word(target, 0), bench.now_s
        while bench.word(target, 0) == before:
            bench.run()
        waited[call, source, qp] = round((bench.now_s - began_s) / PASS_S) - 1
    assert {key: passes for key, passes in waited.items() if passes} == {(5, 0, 1): 3}


def test_a_leftover_stays_back_while_the_job_can_go_on_without_it(engine):
    bench = Bench(engine, rdma_schedule=[{"carrying": "atomics", "calls": 3}])
    bench.post(0, 2, 0, write(0, 64, 4), add32(0, 1))
    bench.post(0, 2, 3, add32(4, 1))
    bench.run(3)
    assert (bench.word(2, 0), bench.word(2, 4)) == (1, 0)
    bench.positions = [in_call(1)] * bench.ranks
    bench.post(2, 0, 3, add32(8, 1))
    bench.run(STUCK_PASSES + 2)
    assert (bench.word(0, 8), bench.word(2, 4)) == (1, 0)
    bench.run(STUCK_PASSES + 1)
    assert bench.word(2, 4) == 1


@pytest.mark.parametrize("deadline_s", [1, 8])
def test_nothing_is_held_once_the_job_has_stood_still_for_a_quarter_of_its_deadline(
    engine, deadline_s
):
    bench = Bench(engine, rdma_schedule=[{"qp": 3}], deadlines={"step": deadline_s})
    bench.post(0, 2, 3, add32(4, 1))
    while not bench.word(2, 4):
        # Other requests keep moving, so the job never looks stuck.
        bench.post(0, 2, 0, add32(0, 1))
        bench.run()
    assert bench.now_s == pytest.approx(deadline_s / 4, abs=2.5 * PASS_S)

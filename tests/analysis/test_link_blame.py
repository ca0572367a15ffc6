"""The rules for links, nodes and stragglers, on small made-up evidence."""

import itertools

import numpy as np
import pytest

from stress.analysis.evidence import Evidence, NetworkPath
from stress.analysis.links import bad_paths, blame_links
from stress.analysis.stragglers import find_stragglers
from stress.analysis.waits import counted_waits, slow_in_wait_matrix
from stress.history.records import FailureRow
from stress.machine.probe import Probe
from stress.markers.board import PEER_COUNTERS
from stress.markers.pace import MAX_BINS, Pace, PaceMeter
from stress.markers.position import EXITS, Point, Schedule, Stage, pack
from stress.markers.status import RankCounters, RankStatus
from stress.runner.link_probe import paths_in_use

GOOD, CUT, SLOW = Probe(True, 1e9, 200), Probe(False), Probe(True, 1e6, 200)
LOSSY, NO_RATE = Probe(True, 1e9, 200, 40), Probe(True)
DISPATCH, COMBINE = (
    pack(Stage.STEPS, 3, 0, p) for p in (Point.DISPATCH_ENTER, Point.COMBINE_ENTER)
)
STALL = FailureRow(kind="stall", message="", source="watchdog")


def paths(nodes, odd):
    return tuple(
        NetworkPath(source=a, target=b, addresses=("", ""), probes=odd.get((a, b), (GOOD,)))
        for a, b in itertools.permutations(range(nodes), 2)
    )


def needed(rate):
    return dict.fromkeys(itertools.permutations(range(4), 2), rate)


def accounts(ranks, **counters):
    zero = np.zeros((ranks, ranks), np.int64)
    return [
        RankCounters(
            peers={name: counters.get(name, zero)[rank] for name in PEER_COUNTERS},
            pace=None,
            idle_s=3.0,
        )
        for rank in range(ranks)
    ]


def blamed(nodes, size=2, first=STALL, ahead=(), **fields):
    statuses = tuple(
        RankStatus(rank, position=COMBINE if rank in ahead else DISPATCH, idle_s=3.0)
        for rank in range(nodes * size)
    )
    evidence = Evidence(
        schedule=Schedule(2),
        ranks_per_node=size,
        first_statuses=statuses,
        statuses=statuses,
        **{"observations": (first,), **fields},
    )
    culprit = blame_links(evidence, first, needed(1e6))
    return culprit and (culprit.kind, list(culprit.nodes))


@pytest.mark.parametrize("probe", [CUT, SLOW, LOSSY])
@pytest.mark.parametrize(
    ("nodes", "bad", "expected"),
    [
        (4, [], None),
        (4, [(2, 1)], ("link", [1, 2])),
        (2, [(0, 1)], ("link", [0, 1])),
        (3, [(0, 1), (1, 0), (1, 2), (2, 1)], ("node", [1])),
        (4, [(0, 3), (1, 3), (2, 3)], ("node", [3])),
        (4, [(0, 3), (1, 3)], ("unknown", [])),
        (4, [(0, 3), (1, 3), (2, 3), (0, 1)], ("unknown", [])),
        (3, [(0, 1), (1, 2), (2, 0)], ("unknown", [])),
    ],
)
def test_bad_paths_make_a_link_a_node_or_nobody(probe, nodes, bad, expected):
    assert blamed(nodes, paths=paths(nodes, dict.fromkeys(bad, (probe,)))) == expected


@pytest.mark.parametrize("probes", [(SLOW, GOOD), (LOSSY, GOOD), (Probe(None),), ()])
def test_one_bad_probe_of_two_or_none_at_all_accuses_nobody(probes):
    assert blamed(4, paths=paths(4, {(1, 2): probes})) is None


@pytest.mark.parametrize("mute", [NO_RATE, Probe(None)])
@pytest.mark.parametrize(
    ("bad", "unmeasured", "expected"),
    [
        ([(1, 2)], [], ("link", [1, 2])),
        ([(1, 2)], [(1, 0)], ("link", [1, 2])),
        # All of node 1's links may be bad.
        ([(1, 2)], [(1, 0), (1, 3)], ("unknown", [])),
        ([(1, 0), (1, 2), (1, 3)], [(0, 2)], ("node", [1])),
        # The whole fabric may be.
        ([(1, 0), (1, 2), (1, 3)], [(0, 2), (0, 3), (2, 3)], ("unknown", [])),
    ],
)
def test_a_probe_with_no_rate_clears_no_link(mute, bad, unmeasured, expected):
    odd = dict.fromkeys(bad, (SLOW, mute)) | dict.fromkeys(unmeasured, (mute,))
    assert blamed(4, paths=paths(4, odd)) == expected


def test_a_link_that_could_not_have_kept_the_ranks_waiting_is_not_slow():
    assert not bad_paths(paths(4, {(1, 2): (SLOW,)}), needed(1e4))


def test_a_bad_link_does_not_explain_wrong_data():
    wrong = FailureRow(kind="wrong_result", message="", source="check")
    assert blamed(4, first=wrong, paths=paths(4, {(1, 2): (CUT,)})) is None


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        ([], None),
        ([(2, 0), (3, 1)], ("link", [0, 1])),
        ([(2, 3)], ("unknown", [])),
        ([(2, 0), (4, 0)], ("unknown", [])),
        ([(2, 0), (4, 0), (0, 2)], ("node", [0])),
    ],
)
def test_only_a_wait_for_a_message_that_was_sent_counts(lost, expected):
    sent, received, awaited = (np.full((6, 6), value) for value in (7, 7, 1))
    for sender, receiver in lost:
        sent[sender, receiver] += 1
    # Rank 5 has not come to the hop in which this one is.
    sent[1, 5], awaited[5, 1] = 8, 0
    counted = accounts(6, sent=sent, received=received, awaited=awaited)
    assert blamed(3, counted_waits=counted_waits(dict(enumerate(counted)))) == expected


@pytest.mark.parametrize(("ahead", "expected"), [((12, 15), ("link", [0, 1])), ((), None)])
def test_a_librarys_wait_for_a_peer_that_has_left_the_call_is_a_lost_message(ahead, expected):
    said = tuple(
        FailureRow(rank=rank, kind="ep_timeout", message="", source="output", awaited=[rank + 8])
        for rank in (4, 7)
    )
    assert blamed(2, 8, said[0], ahead, observations=said) == expected


def test_each_rail_is_a_path_of_its_own():
    used = {0: {("a0", "a1"): 0, ("b0", "b1"): 4, ("lo", "lo"): 0}, 1: {("b1", "b0"): 0}, 2: {}}
    found = paths_in_use(used, {0: "a0", 1: "a1", 2: "a2"})
    first = [(p.addresses, p.unanswered) for p in found if (p.source, p.target) == (0, 1)]
    assert first == [(("a0", "a1"), 0), (("b0", "b1"), 4)]
    assert {(p.source, p.target) for p in found} == set(itertools.permutations(range(3), 2))


@pytest.mark.parametrize(
    ("receivers", "senders", "more_rows", "slow"),
    [
        (slice(0, 2), slice(4, 6), 1, [(2, 0)]),
        (slice(0, 2), slice(4, 6), 30, []),
        # A late sender, and an early receiver.
        (slice(0, 8), slice(4, 5), 1, []),
        (slice(0, 2), slice(0, 8), 1, []),
    ],
)
def test_the_wait_matrix_tells_a_link_from_a_late_rank_and_a_load(
    receivers, senders, more_rows, slow
):
    waits, rows = np.full((8, 8), 10**6), np.full((8, 8), 100)
    waits[receivers, senders] *= 30
    rows[receivers, senders] *= more_rows
    found = slow_in_wait_matrix(accounts(8, dispatch_wait_cycles=waits, rows=rows), 4, steps=1)
    assert [(finding.source, finding.target) for finding in found] == slow


def pace(own_ms, rows=100, starved_ms=0):
    own_ms, rows, starved_ms = (np.zeros(20) + value for value in (own_ms, rows, starved_ms))
    return Pace(
        first_steps=np.arange(20),
        own_s=own_ms / 1e3,
        calls_s=own_ms * 0,
        rows=rows,
        starved_s=starved_ms / 1e3,
    )


@pytest.mark.parametrize(
    ("last", "tokens", "is_late"),
    [
        (pace(60), 64, True),
        (pace(60, rows=0), 0, True),
        (pace([10] * 10 + [60] * 5 + [10] * 5), 64, True),
        (pace([10] * 10 + [900] * 4 + [10] * 6), 64, False),
        (pace(60, rows=600), 64, False),
        (pace(60), 384, False),
        (pace(60, starved_ms=50), 64, False),
        (pace(200, rows=600), 64, True),
    ],
)
def test_a_straggler_is_late_again_and_again_and_beyond_its_load(last, tokens, is_late):
    found = find_stragglers([pace(10), pace(10), pace(1, rows=0), last], [64, 64, 0, tokens])
    assert list(found) == ([3] if is_late else [])


@pytest.mark.parametrize("pause", [Point.IDLE_ENTER, Point.REBALANCE_ENTER])
@pytest.mark.parametrize("every", [1, 2])
def test_a_pause_between_steps_hides_no_lateness_after_it(pause, every):
    schedule, markers, now_ns = Schedule(1), [], 0
    for step in range(8):
        between = (pause, EXITS[pause]) if step and step % every == 0 else ()
        for point in between + schedule.round_points:
            now_ns += {Point.DISPATCH_ENTER: 10**7, EXITS[pause]: 10**9}.get(point, 0)
            rows = 7 if point is Point.EXPERTS_EXIT else -1
            markers.append((pack(Stage.STEPS, step, 0, point), now_ns, rows))
    meter = PaceMeter(schedule)
    meter.add(np.array(markers))
    assert meter.pace().own_s.tolist() == [0.01] * 7


@pytest.mark.parametrize(("steps", "width"), [(11, 1), (4 * MAX_BINS + 1, 4)])
@pytest.mark.parametrize(("starved_ns", "own_ns"), [(None, 4000), (250, 3000)])
def test_a_pace_is_the_same_however_the_markers_arrive(steps, width, starved_ns, own_ns):
    schedule = Schedule(1)
    places = itertools.product(range(steps), schedule.round_points)
    markers = np.array([[pack(Stage.STEPS, s, 0, p), 0, -1] for s, p in places])
    markers[:, 1] = 1000 * np.arange(len(markers))
    if starved_ns:
        markers[:, 2] = -2 - starved_ns * np.arange(len(markers))
    markers[3::6, 2] = 7
    meter = PaceMeter(schedule)
    for chunk in np.array_split(markers, 17):
        meter.add(chunk)
    found = meter.pace()
    assert found.first_steps.tolist() == list(range(0, steps - 1, width))
    assert (set(found.own_s), set(found.calls_s), set(found.rows)) == ({own_ns / 1e9}, {2e-6}, {7})

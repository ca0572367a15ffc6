"""What is read out of tiny histories."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from stress.report.results import open_result
from stress.report.view import pairs, phases, scan
from stress.report.view.run import RankRole, RunView
from stress.report.view.waiting import RankWait, Waiting
from tests.report.histories import History


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "run")


def opened(history):
    return RunView(open_result(str(history.write(part=99))))


def test_ranks_in_a_call_wait_for_the_one_that_is_not(history):
    waiting = Waiting(opened(history.last_rounds().frozen(2)))
    assert waiting.waits == [RankWait((0, 1, 3), (2,), named=False)]
    assert [waiting.words(rank) for rank in (0, 2)] == [
        "waits in dispatch",
        "never entered dispatch",
    ]
    shares = waiting.arrival_shares()
    assert shares[[0, 1, 3], 2].min() > 0.99
    assert np.delete(shares[[0, 1, 3]], 2, axis=1).max() < 0.01


def test_a_cut_link_has_no_absent_rank_and_its_ends_are_not_culprits(history):
    run = opened(history.last_rounds().waiting(range(4)).failed("stall", "link", [1, 2]))
    assert run.roles == {1: RankRole.LINK_END, 2: RankRole.LINK_END}
    assert (run.link, Waiting(run).waits) == ([0, 1], [])


def test_the_peers_that_a_library_names_are_edges_but_not_blame(history):
    history.last_rounds().waiting(range(4)).observed("ep_timeout", rank=0, awaited=[3, 77])
    run = opened(history.failed("ep_timeout", "unknown", [3]))
    assert run.roles == {3: RankRole.SUSPECT}
    assert Waiting(run).waits == [RankWait((0,), (3,), named=True)]


def test_a_rank_that_was_noted_early_is_not_waited_for(history):
    """After a death, one agent's account may be older than another's."""
    history.call(0, "dispatch", 9.0, step=11).summary(0, "dispatch", 9.0, 9.9, 1e-3)
    history.call(1, "experts", 9.0, 9.1, step=11)
    history.call(2, "combine", 9.8, 9.9, step=19).waiting([3])
    waiting = Waiting(opened(history.failed("process_died", "rank", [2], rank=2, source="exit")))
    assert waiting.waits == [RankWait((3,), (2,), named=False)]
    assert waiting.words(0) == "last calls only summarised"
    assert waiting.words(1) == "last seen after experts of step 11, layer 0"


def test_a_silent_node_is_not_said_to_have_missed_a_call(history):
    history.last_rounds().waiting([0, 1]).failed("stall", "node", [2, 3])
    assert Waiting(opened(history)).words(2) == "last seen after combine of step 19, layer 1"


def test_an_attention_group_does_not_wait_for_ranks_outside_it(history):
    for rank in range(4):
        history.call(rank, "sync", 9.0, 9.1).call(rank, "attention", 9.1, 9.2 if rank else None)
    history.call(1, "sync", 9.2).call(2, "sync", 9.2).call(3, "sync", 9.2, 9.3).waiting([3])
    waiting = Waiting(opened(history.failed("stall", "rank", [0])))
    assert waiting.waits == [RankWait((3,), (0,), named=False)]


def test_wrong_data_leaves_nobody_waiting(history):
    history.last_rounds().waiting([0, 1]).failed("wrong_result", "rank", [2], rank=1)
    waiting = Waiting(opened(history))
    assert (waiting.waits, waiting.inside, waiting.words(1)) == ([], {}, "saw wrong_result")


@pytest.mark.parametrize("seconds", [8, 100, 3000])
def test_merging_bins_keeps_the_means_and_the_longest_call(history, monkeypatch, seconds):
    monkeypatch.setattr(scan, "ROWS_AT_ONCE", 1)
    for part, start_s in enumerate(np.linspace(1, seconds, 8)):
        history.summary(1, "dispatch", start_s, start_s + 0.1, 1e-3, count=30, max_s=part + 1.0)
        history.summary(1, "dispatch", start_s, start_s + 0.1, 5e-3, count=10)
        history.summary(0, "experts", start_s, start_s + 0.1, 1e-3, rows=64)
        history.summary(0, "experts", start_s, start_s + 0.1, 1e-3).write(part)
    windows = opened(history).phases.windows
    means_s = windows.mean("duration_s", "dispatch")
    assert np.isnan(means_s[[0, 2, 3]]).all()
    seen = np.isfinite(means_s[1])
    assert means_s[1, seen] == pytest.approx(2e-3)
    assert windows.mean("rows", "experts")[0, seen] == pytest.approx(64)
    longest_s = windows.longest_s("dispatch")[1]
    assert set(longest_s[seen]) == set(range(1, 9))
    assert windows.times_s[np.nanargmax(longest_s)] == pytest.approx(seconds, abs=windows.width_s)


def test_only_the_longest_of_many_slow_calls_are_held(history, monkeypatch):
    monkeypatch.setattr(phases, "MAX_SLOWEST_CALLS", 2)
    for length_s in (3, 1, 5, 2, 4):
        history.call(0, "combine", 1.0, 1.0 + length_s, detail="slowest")
    read = opened(history).phases
    assert (read.slowest["duration_s"].to_pylist(), read.slowest_left_out) == ([5, 4], 3)


def test_traffic_is_summed_by_receiver_and_sender(history):
    history.traffic(1, 0, 3, 5).traffic(2, 0, 3, 7, dispatch_wait_cycles=2, combine_wait_cycles=3)
    run = opened(history.traffic(2, 9, 0, 1))
    read = pairs.read_pairs(run.folder, 4)
    assert (read.rows[3, 0], read.rows.sum(), read.wait_cycles[3, 0]) == (12, 12, 5)
    assert read.since_s is None


def test_reading_the_end_of_traffic_favours_no_receiver(history, monkeypatch):
    for part in range(9):
        history.traffic(part, 0, part % 2, 10).write(part)
    run = opened(history)
    sizes = [file.stat().st_size for file in sorted(history.path.glob("traffic/*"))]
    monkeypatch.setattr(pairs, "WHOLE_BYTES", sum(sizes[-3:]))
    read = pairs.read_pairs(run.folder, 4)
    assert read.since_s == 6
    assert read.rows[0, 0] == read.rows[1, 0] > 0


@pytest.mark.parametrize("merged", [False, True])
def test_a_part_that_lacks_a_later_column_is_read_with_the_others(history, monkeypatch, merged):
    monkeypatch.setattr(scan, "MAX_ROWS_AHEAD", 0 if merged else 100)
    part = history.call(0, "dispatch", 1.0, 2.0).write() / "phases" / "part-000000.parquet"
    pq.write_table(pq.read_table(part).drop_columns("microbatch"), part)
    calls = opened(history.call(0, "combine", 2.0, 3.0)).calls[0]
    assert [(call.phase, call.microbatch) for call in calls] == [("dispatch", None), ("combine", 0)]

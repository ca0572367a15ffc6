import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stress.markers import position as at
from stress.markers.position import Point, Schedule, Stage
from stress.markers.ring import RingReader, RingWriter
from stress.markers.spans import SpanBuilder

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@SEEDED
@given(st.lists(st.integers(0, 40), max_size=12))
def test_each_marker_is_read_once_in_order_or_counted_as_an_overrun(bursts):
    words = np.zeros((16, 4), np.int64)
    writer, reader, written, read = RingWriter(words), RingReader(words), 0, []
    for burst in bursts:
        for written in range(written + 1, written + burst + 1):  # noqa: B020
            writer.write(written, -written, 7)
        read += reader.drain()[:, 0].tolist()
    assert read == sorted(set(read))
    assert len(read) + reader.overruns == written
    assert (reader.overruns > 0) == any(burst > 16 for burst in bursts)


def test_a_half_written_record_is_not_read_until_it_is_whole():
    words = np.zeros((4, 4), np.int64)
    reader = RingReader(words)
    RingWriter(words).write(1, 2, 3)
    words[0, 1] = 0
    assert reader.drain().tolist() == []
    words[0, 1] = 2
    assert reader.drain().tolist() == [[1, 2, 3]]


@SEEDED
@given(st.sampled_from([1, 2]), st.data())
def test_a_left_out_marker_is_found_however_the_rest_arrive(microbatches, data):
    schedule = Schedule(layers=2, microbatches=microbatches)
    rounds = [(step, layer) for step in range(3) for layer in range(2)]
    positions = [at.pack(Stage.STEPS, *r, point) for r in rounds for point in schedule.round_points]
    missing = data.draw(st.sampled_from([None, *positions]))
    markers = [[position, 0, -1] for position in positions if position != missing]
    markers.append([at.stage_exit(Stage.STEPS), 0, 3])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(markers)), max_size=4)))
    builder = SpanBuilder(schedule)
    spans = sum(len(builder.add(chunk)) for chunk in np.split(np.array(markers), cuts))
    assert builder.gap == missing
    assert missing is not None or spans == len(rounds) * 3 * microbatches


@pytest.mark.parametrize("whole", [True, False])
def test_a_rank_that_waits_in_a_rebalance_has_shown_what_it_left_out(whole):
    schedule = Schedule(layers=1)
    points = schedule.round_points[: None if whole else -2]
    builder = SpanBuilder(schedule)
    builder.add(np.array([[at.pack(Stage.STEPS, 0, 0, point), 0, -1] for point in points]))
    for point in (Point.REBALANCE_ENTER, Point.REBALANCE_EXIT, Point.DISPATCH_ENTER):
        builder.add(np.array([[at.pack(Stage.STEPS, 1, 0, point), 0, -1]]))
        assert builder.gap == (None if whole else at.pack(Stage.STEPS, 0, 0, Point.COMBINE_ENTER))


@pytest.mark.parametrize(
    ("position", "place", "waits"),
    [
        (at.NOWHERE, "init", False),
        (at.pack(Stage.INIT), "init", True),
        (at.stage_exit(Stage.INIT), "warmup", False),
        (at.stage_exit(Stage.WARMUP), "dispatch of step 0, layer 0", False),
        (at.pack(Stage.STEPS, 4, 0, Point.DISPATCH_ENTER), "dispatch of step 4, layer 0", True),
        (at.pack(Stage.STEPS, 4, 0, Point.EXPERTS_EXIT), "combine of step 4, layer 0", False),
        (at.pack(Stage.STEPS, 4, 1, Point.COMBINE_EXIT), "dispatch of step 5, layer 0", False),
    ],
)
def test_a_last_marker_says_where_a_rank_is_and_whether_it_waits(position, place, waits):
    schedule = Schedule(layers=2)
    assert (str(schedule.place(position)), schedule.waits(position)) == (place, waits)

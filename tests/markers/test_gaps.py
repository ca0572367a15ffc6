import numpy as np
import pytest

from stress.markers import position as at
from stress.markers.gaps import GapMeter, StepGap
from stress.markers.load import Load
from stress.markers.position import Point, Stage

DECODE, PREFILL = Load(tokens=3, decode_keys=7), Load(tokens=15, prefills=1)


def markers(*steps):
    """Each step is its load and how long its attention takes, after a rest of a minute."""
    rows, now_ms = [], 0
    for step, (load, attention_ms) in enumerate(steps):
        for point, then_ms, value in (
            (Point.IDLE_ENTER, 60_000, -1),
            (Point.IDLE_EXIT, 1, -1),
            (Point.ATTENTION_ENTER, attention_ms, load.pack()),
            (Point.ATTENTION_EXIT, 1, -1),
        ):
            rows.append((at.pack(Stage.STEPS, step, 0, point), now_ms * 10**6, value))
            now_ms += then_ms
    return np.array(rows)


@pytest.mark.parametrize("pieces", [1, 5, 16])
@pytest.mark.parametrize(("every", "sample"), [(1, (DECODE, 0.004)), (3, (DECODE, 0.002))])
def test_the_sample_is_the_last_whole_checked_step_without_its_rest(pieces, every, sample):
    meter = GapMeter(check_every=every)
    steps = markers((DECODE, 2), (DECODE, 3), (DECODE, 4), (PREFILL, 900))
    for piece in np.array_split(steps, pieces):
        meter.add(piece)
    assert (meter.take(), meter.take()) == (StepGap(*sample), None)
    assert (meter.has_run(DECODE), meter.has_run(PREFILL)) == (True, False)

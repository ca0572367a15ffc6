"""The time for which a late reader held a child up."""

import os
import time

import pytest

from stress.targets.synthetic.pipes import LinePipe


@pytest.mark.parametrize(("size", "excused"), [(2**16, True), (100, False)])
def test_the_waits_before_and_after_a_read_of_a_full_pipe_are_excused(size, excused):
    pipe = LinePipe()
    pipe.read()
    os.write(pipe.child_fd, b"\n" * size)
    time.sleep(0.05)
    assert len(pipe.read()) == size
    time.sleep(0.05)
    assert pipe.blocked_s >= 0.1 if excused else pipe.blocked_s == 0
    pipe.close()

"""Which time says nothing of whether a process is hung."""

import subprocess
import sys
import time

import pytest

from stress.machine.activity import Activity, ActivityReader, Thread


def thread(state, ran_s=0.0, waited_s=0.0, page_faults=0):
    return Thread(state, page_faults, 1 + ran_s, waited_s)


@pytest.mark.parametrize(
    ("before", "after", "excused_s"),
    [
        ([thread("S")], [thread("S")], 0),
        ([thread("T")], [thread("T")], 0),
        ([thread("R")], [thread("R", ran_s=1)], 0),
        # A wait that is still going on is not in the kernel's count yet.
        ([thread("R")], [thread("R")], 1),
        ([thread("R")] * 3, [thread("R", ran_s=0.25)] * 3, 0.75),
        ([thread("S")] * 3, [thread("S", waited_s=0.25)] * 3, 0.75),
        ([thread("S")] * 3, [thread("S", waited_s=0.5)] * 3, 1),
        ([thread("R"), thread("S")], [thread("R", ran_s=0.5), thread("S", waited_s=0.5)], 0.75),
        ([thread("S")], [thread("D")], 1),
        ([thread("R")], [Thread("R", 0, 2, 0, is_ending=True)], 1),
        ([thread("R")], [thread("R", ran_s=1, page_faults=1)], 1),
        ([thread("S")], [thread("S")] * 2, 1),
        ([thread("S", ran_s=-1)], [thread("S", ran_s=-1)], 0.9),
    ],
)
def test_only_time_in_which_a_process_could_have_moved_counts(before, after, excused_s):
    then, now = Activity(0, dict(enumerate(before)), {}), Activity(1, dict(enumerate(after)), {})
    assert now.excused_s(then) == pytest.approx(excused_s)


@pytest.mark.parametrize(("state", "excused_s"), [("R", 1), ("S", 0)])
def test_a_child_at_work_excuses_its_parent_and_one_that_sleeps_does_not(state, excused_s):
    then, now = (Activity(time_s, {1: thread("S")}, {2: thread(state)}) for time_s in (0, 1))
    assert now.excused_s(then) == excused_s


def test_the_reader_sees_a_child_that_was_started_since_its_last_search():
    script = "import os, sys; print(flush=True); input(); os.fork() or print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-S", "-c", script], bufsize=0, **pipes) as process:
        process.stdout.readline()
        reader = ActivityReader()
        before = reader.read([process.pid])
        process.stdin.write(b"\n")
        process.stdout.readline()
        after = reader.read([process.pid])
    assert ([*before.threads], len(before.descendants)) == ([process.pid], 0)
    assert len(after.descendants) == 1
    assert before.time_s < after.time_s < time.monotonic()

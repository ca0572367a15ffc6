import os
import signal
import subprocess
import sys

import pytest

from stress.analysis.stacks import diagnose_stacks
from stress.analysis.stacks_text import parse_stacks
from stress.machine.rank_processes import Status, find_rank_processes, read_state
from stress.machine.stacks import StackProblem, dump_stacks, sample_ranks

PROGRAM = "import sys\ndef all_reduce():\n print(flush=True); sys.stdin.read()\nall_reduce()"


@pytest.fixture
def ranks():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", PROGRAM, "--api-key=hunter2"]
    started = [subprocess.Popen(command, env=os.environ | {"RANK": n}, **pipes) for n in "01"]
    for process in started:
        process.stdout.readline()
    yield started
    for process in started:
        process.kill()
        process.communicate()


def test_a_stopped_process_is_read_and_stays_stopped(ranks):
    ranks[1].send_signal(signal.SIGSTOP)
    os.waitpid(ranks[1].pid, os.WUNTRACED)
    text = sample_ranks(find_rank_processes(p.pid for p in ranks), "a", 0.1, timeout_s=60)
    samples = parse_stacks(text)
    assert {sample.main.frames[0].name for sample in samples} == {"all_reduce"}
    finding = diagnose_stacks(samples)
    assert (finding.culprits, finding.reason, finding.waiting) == ([1], "stopped", [0])
    assert read_state(ranks[1].pid).status is Status.STOPPED
    assert "hunter2" not in text


def test_a_rank_that_ends_is_named(ranks):
    found = find_rank_processes(process.pid for process in ranks)
    ranks[0].kill()
    os.waitid(os.P_PID, ranks[0].pid, os.WEXITED | os.WNOWAIT)
    assert dump_stacks([ranks[0].pid], 60)[ranks[0].pid].problem is StackProblem.ENDED
    finding = diagnose_stacks(parse_stacks(sample_ranks(found, "a", 0, timeout_s=60)))
    assert (finding.culprits, finding.reason) == ([0], "ended")


def test_no_time_gives_no_stack(ranks):
    assert dump_stacks([ranks[0].pid], 0)[ranks[0].pid].problem is StackProblem.TIMED_OUT

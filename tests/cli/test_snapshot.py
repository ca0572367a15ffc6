import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import ROOT, command, epstress

JOB = Path(__file__).with_name("hung_job.py")


@contextlib.contextmanager
def hung_job(*functions, prefix=lambda rank: []):
    """Yields the options that name its processes."""
    with contextlib.ExitStack() as stack:
        options = []
        for rank, function in enumerate(functions):
            words = [*prefix(rank), sys.executable, str(JOB), function]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(words, env=os.environ | {"RANK": str(rank)}, **pipes)
            stack.enter_context(process).stdout.readline()
            options.append(f"--pid={process.pid}")
        yield options


def test_the_odd_rank_is_named_and_its_folder_says_the_same(tmp_path):
    with hung_job("all_reduce", "load_adapter", "all_reduce") as pids:
        done = epstress("snapshot", *pids, "--duration=2", "--out", tmp_path, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["motion"], result["culprits"]) == (1, "stalled", [1])
    assert (result["failure"]["kind"], result["awaited"]) == ("stall", [1])
    assert "load_adapter" in done.stderr
    report = epstress("report", result["path"])
    assert report.returncode == 1 and result["reason"] in report.stdout
    again = json.loads(epstress("triage", result["path"], "--json").stdout)
    assert (again["failure"]["kind"], again["awaited"]) == ("stall", [1])


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="gives up a right")
def test_without_the_right_to_trace_it_says_which_to_give(tmp_path):
    with hung_job("all_reduce", "load_adapter") as pids:
        words = command("snapshot", *pids, "--duration=2", "--out", tmp_path, "--json")
        weaker = ["setpriv", "--bounding-set=-sys_ptrace", *words]
        done = subprocess.run(weaker, cwd=ROOT, capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["failure"], result["awaited"]) == (3, None, [])
    assert "SYS_PTRACE" in result["warnings"][0]


def test_a_process_that_is_not_there_is_bad_input(tmp_path):
    done = epstress("snapshot", "--pid", 2**22, "--out", tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "no such process" in done.stderr

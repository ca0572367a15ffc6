"""`submit` up to the cluster, and its part on the cluster. The lab's tests have the rest."""

import json
import os
import socket
import subprocess
import sys

import click
import pytest

from stress.cli import group
from stress.errors import BadInput
from stress.launch.jobs.log import JobLog
from tests.running import ROOT, epstress


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-- run frozen-rank", "give the URL of Ray's Jobs API"),
        ("--address 127.0.0.1:6379 -- run frozen-rank", "give the URL of Ray's Jobs API"),
        ("--address http://127.0.0.1:port -- run frozen-rank", "give the URL of Ray's Jobs API"),
        ("--address http://me:secret@127.0.0.1:1 -- doctor", "keep credentials out"),
        ("-- saok smoke", "Did you mean 'soak'"),
        ("-- soak smoke --duraton 1h", "No such option"),
        ("-- epstress run frozen-rank", "only what follows"),
        ("-- submit -- doctor", "no use for a job"),
        ("-- triage a.log", "no use for a job"),
        ("-- report /runs/a --html a.html", "a.html: the job would write to its own copy"),
        ("-- soak results/a --resume", "results/a: the job would write to its own copy"),
    ],
)
def test_a_mistake_is_found_before_any_cluster_is_asked(monkeypatch, line, said):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    with pytest.raises((BadInput, click.UsageError), match=said):
        group.main(["submit", *line.split()], standalone_mode=False)


def test_a_cluster_that_does_not_answer_is_inconclusive():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a", "no_proxy": "*"}
        done = epstress("submit", "--address", address, "--json", "--", "doctor", env=env)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (3, "inconclusive")
    assert result["outcome"] == "not_started" and address in result["reason"]


def test_bad_input_inside_the_job_is_2_and_a_relative_out_leaves_rays_folder(tmp_path):
    options = ["--job-id=job", "--out=runs", f"--submitted-from={tmp_path / 'only-on-a-laptop'}"]
    done = subprocess.run(
        [sys.executable, "-m", "stress.cli.submitted", *options, "--", "run", "absent.yaml"],
        env=os.environ | {"HOME": str(tmp_path)},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    shown = []
    log = JobLog("job", shown.append)
    log.take(done.stdout, 0)
    assert (done.returncode, log.answer.exit_code, log.answer.stdout) == (2, 2, "")
    assert f"results go to {tmp_path / 'runs'}" in shown[0] and "absent.yaml: no such" in shown[1]

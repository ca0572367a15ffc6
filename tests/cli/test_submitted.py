"""The job's side of `submit`, started as Ray starts it: in a folder that is not the submitter's."""

import os
import subprocess
import sys

from tests.running import ROOT, scenario_file


def job(cwd, *words):
    line = [sys.executable, "-m", "stress.cli.submitted", "--job-id=j", *map(str, words)]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True, timeout=120)


def test_a_file_that_was_not_uploaded_is_not_taken_from_the_head(tmp_path):
    name, origin = scenario_file(tmp_path).name, f"--submitted-from={tmp_path}"
    assert job(tmp_path, origin, "--start-empty", "--", "check", name).returncode == 2


def test_a_query_reads_where_a_relative_out_wrote(tmp_path):
    (origin := tmp_path / "submitter").mkdir()
    options = (f"--submitted-from={origin}", "--out=r", "--out-flag=--results")
    done = job(tmp_path, *options, "--", "query", "runs", "--results", "r")
    assert f"{origin / 'r'}: no such folder" in done.stderr

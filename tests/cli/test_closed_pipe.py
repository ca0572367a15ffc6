"""A command whose reader has gone ends as it would have."""

import json
import os
import subprocess

import pytest

from tests.history.folders import FORMAT_1
from tests.running import ROOT, command, scenario_file


def unread(*arguments):
    """The exit code, with both streams going to a pipe that nobody reads."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:  # noqa: PTH123
        done = subprocess.run(command(*arguments), cwd=ROOT, stdout=pipe, stderr=pipe, timeout=120)
    return done.returncode


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["list"], 0),
        (["report", FORMAT_1 / "nowhere"], 2),
        (["report", FORMAT_1, "--trace", "/dev/stdout"], 1),
        (["compare", FORMAT_1, FORMAT_1], 3),
        (["query", "from range(1000000000000)", "--csv", "--results", FORMAT_1], 0),
    ],
)
def test_the_exit_code_is_the_commands_own(arguments, code):
    assert unread(*arguments) == code


def test_a_run_goes_on_to_its_verdict(tmp_path):
    file = scenario_file(tmp_path, topology={"nodes": 1, "ranks_per_node": 1})
    assert unread("run", file, "--out", tmp_path, "--run-id", "piped") == 0
    assert json.loads((tmp_path / "piped/verdict.json").read_text())["verdict"] == "pass"

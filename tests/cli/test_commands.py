"""`check`, `list`, and `run` up to the moment at which it would start Ray."""

import json
import subprocess
import sys

import pytest

from stress.scenario.loading import builtin_scenarios
from tests.running import ROOT, epstress, scenario_file

HEAVY = "{'ray', 'torch', 'duckdb', 'triton'}"


def heavy_imports(*arguments):
    program = (
        "import sys\nfrom stress.cli import main\n"
        f"try: main()\nexcept SystemExit as e: print(e.code, sorted({HEAVY} & set(sys.modules)))"
    )
    line = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)


def test_a_bad_scenario_is_refused_before_ray_is_even_imported(tmp_path):
    path = tmp_path / "typo.yaml"
    path.write_text("name: typo\nworkload:\n  stpes: 3\n")
    done = heavy_imports("run", path, "--out", tmp_path / "out")
    assert done.stdout == "2 []\n"
    assert done.stderr == f"error: {path}:3: workload.stpes: unknown key. Did you mean 'steps'?\n"
    assert not (tmp_path / "out").exists()


def test_check_needs_neither_ray_nor_torch():
    assert heavy_imports("check", "frozen-rank").stdout.endswith("0 []\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--run-id", "../up"], "--run-id"),
        (["--run-id", "taken"], "exists already"),
        (["--label", "novalue"], "KEY=VALUE"),
        (["--out", "/dev/null/under"], "cannot be written"),
    ],
)
def test_bad_options_are_bad_input_and_overwrite_nothing(tmp_path, arguments, words):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "verdict.json").write_text("mine")
    done = epstress("run", "frozen-rank", "--out", tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "taken" / "verdict.json").read_text() == "mine"


def test_check_exits_1_and_names_the_limit_and_the_fix(tmp_path):
    path = scenario_file(tmp_path, backend="deepep-ll")
    done = epstress("check", path, "--set", "model.hidden=1024", "--json")
    (violation,) = json.loads(done.stdout)["violations"]
    assert (done.returncode, violation["limit"], violation["field"]) == (
        1,
        "hidden",
        "model.hidden",
    )
    assert "2048" in violation["fix"]


def test_list_gives_every_scenario_back_end_and_fault_with_a_description():
    listed = json.loads(epstress("list", "--json").stdout)
    assert [entry["name"] for entry in listed["scenarios"]] == list(builtin_scenarios())
    assert {"gloo", "deepep-v2"} <= {entry["name"] for entry in listed["backends"]}
    assert {"kill", "trap", "partition"} <= {entry["name"] for entry in listed["faults"]}
    assert all(entry["description"] for entries in listed.values() for entry in entries)

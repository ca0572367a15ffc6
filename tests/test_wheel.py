"""The wheel, installed away from the checkout beside the dependencies that are here."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.running import ROOT


def call(*line, **options):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def installed(wheel):
    """Calls a program of the installed copy, in a folder that has no source."""
    site, home = wheel.parent / "site", wheel.parent / "home"
    home.mkdir()
    offline = ["--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, wheel)
    # The path comes before the checkout, which `make` installs as editable.
    env = {**os.environ, "PYTHONPATH": str(site), "PATH": f"{site}/bin:{os.environ['PATH']}"}
    return lambda *line: call(*line, cwd=home, env=env, timeout=300)


def test_the_wheel_holds_every_file_of_the_package_and_every_built_in(wheel):
    places = {"stress": "stress", "scenarios": "stress/scenario/builtin"}
    wanted = {
        f"{there}/{path.relative_to(ROOT / here)}"
        for here, there in places.items()
        for path in (ROOT / here).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


def test_the_installed_command_runs_a_built_in_from_its_own_files(installed, wheel):
    small = ["model.hidden=128", "workload.tokens_per_rank=8", "topology.ranks_per_node=1"]
    fault = ["faults.0.rank=1", "faults.0.step=1", "expect.culprit.rank=1"]
    changes = [f"--set={change}" for change in small + fault]
    result = json.loads(installed("epstress", "run", "frozen-rank", *changes, "--json"))
    assert (result["verdict"], result["culprit"]["ranks"]) == ("pass", [1])
    # The waiting rank's stack shows which copy the ranks ran.
    stack = (wheel.parent / "home/results" / result["run_id"] / "logs/rank-0.log").read_text()
    assert f"{wheel.parent}/site/stress/targets/" in stack and f"{ROOT}/stress" not in stack

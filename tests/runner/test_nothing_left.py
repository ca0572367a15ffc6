"""No process or folder outlives a run. `benchmarks/lifecycle.py` kills the driver at random."""

import contextlib
import re
from pathlib import Path

import psutil
import pytest

from tests.runner.driver import Driver, wait_until
from tests.running import scenario_file


@pytest.fixture
def daemons(tmp_path):
    """A folder in which each process that the back end detaches leaves its id."""
    folder = tmp_path / "daemons"
    folder.mkdir()
    yield folder
    for process in running(folder):
        process.kill()


def running(folder):
    found = []
    for path in folder.iterdir():
        with contextlib.suppress(psutil.NoSuchProcess):
            if str(folder) in (process := psutil.Process(int(path.name))).cmdline():
                found.append(process)
    return found


def detaching(folder):
    return {
        "backend": "tests.runner.unruly:Unruly",
        "backend_options": {"does": "detaches", "folder": str(folder)},
        "topology": {"nodes": 1},
    }


@pytest.mark.parametrize("faults", [[], [{"kind": "kill", "rank": 0, "step": 2}]])
def test_a_detached_child_ends_with_its_run_while_the_agents_stay(run, daemons, faults):
    result = run(**detaching(daemons), faults=faults)
    assert result["outcome"] == ("failed" if faults else "clean")
    assert len(list(daemons.iterdir())) == 2 and not running(daemons)


def test_a_detached_child_ends_when_the_driver_is_killed(tmp_path, daemons):
    endless = {"steps": None, "duration": "1h"}
    driver = Driver(scenario_file(tmp_path, workload=endless, **detaching(daemons)), tmp_path)
    try:
        driver.await_steps()
        assert len(running(daemons)) == 2
        driver.process.kill()
        wait_until(lambda: not running(daemons), "the daemons to end")
    finally:
        driver.end()


def test_the_janitor_outlasts_all_that_ray_had_started_when_the_driver_was_killed(tmp_path):
    driver = Driver(scenario_file(tmp_path), tmp_path)

    def find(words):
        for process in set(driver.survivors()):
            with contextlib.suppress(psutil.NoSuchProcess):
                if re.search(words, " ".join(process.cmdline()[:3])):
                    return process
        return None

    def raylet_has_children():
        driver.family = []
        driver.note_family()
        return find(r"runtime_env/agent/main\.py|RuntimeEnvAgent")

    try:
        wait_until(raylet_has_children, "Ray's agent")
        janitor = find("stress.launch.janitor")
        folder = Path(janitor.cmdline()[-1])
        driver.process.kill()
        wait_until(lambda: janitor not in driver.survivors(), "the janitor to end")
        assert not find(".") and not folder.exists()
    finally:
        driver.end()

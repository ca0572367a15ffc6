"""The command from start to end, and cut short. `benchmarks/lifecycle.py` times these."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.runner.driver import Driver, wait_until
from tests.running import ROOT, command, scenario_file

ENDLESS = {"steps": None, "duration": "1h"}


@pytest.fixture
def start(tmp_path):
    drivers = []

    def start(**changes):
        drivers.append(Driver(scenario_file(tmp_path, workload=ENDLESS, **changes), tmp_path))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.end()


def test_a_killed_driver_leaves_history_and_no_process_not_even_a_stopped_one(start):
    driver = start(faults=[{"kind": "freeze", "rank": 1, "step": 30}], deadlines={"step": "10m"})
    driver.await_steps()
    wait_until(lambda: driver.verdict()["faults"][0]["fired"], "the freeze")
    words = " ".join(word for process in driver.survivors() for word in process.cmdline())
    ray_folder = Path(re.search(r"stress.launch.janitor (\S+)", words)[1])
    driver.process.kill()
    wait_until(lambda: not driver.survivors(), "every process to end")
    verdict = driver.verdict()
    assert (verdict["outcome"], verdict["verdict"]) == ("interrupted", "inconclusive")
    assert pq.read_table(driver.folder / "phases").num_rows > 0
    assert pq.read_table(driver.folder / "runs")["outcome"].to_pylist() == ["interrupted"]
    assert not ray_folder.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_ends_the_run_in_order(start, number):
    driver = start()
    driver.await_steps()
    os.killpg(driver.process.pid, number)
    printed = json.loads(driver.process.communicate(timeout=60)[0])
    assert driver.process.returncode == 3
    assert printed == driver.verdict()
    assert (printed["outcome"], printed["failure"]) == ("interrupted", None)
    assert printed["reason"] == f"interrupted by {number.name}"
    wait_until(lambda: not driver.survivors(), "every process to end")


def test_a_signal_while_ray_starts_is_an_interruption_too(start):
    driver = start()

    def ray_is_starting():
        driver.note_family()
        return any("gcs_server" in process.name() for process in driver.survivors())

    wait_until(ray_is_starting, "Ray's first process")
    driver.process.terminate()
    printed = json.loads(driver.process.communicate(timeout=60)[0])
    assert (driver.process.returncode, printed["outcome"]) == (3, "interrupted")
    wait_until(lambda: not driver.survivors(), "every process to end")


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_demo_names_its_rank_and_touches_no_address_but_loopback(tmp_path):
    trace = tmp_path / "trace"
    tracing = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,sendto",
        "-o",
        trace,
    ]
    shorter = ["--set", "faults.0.step=2", "--set", "deadlines.step=5s"]
    run = command("run", "frozen-rank", "--out", tmp_path, *shorter)
    done = subprocess.run([*tracing, *run], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert lines[0].startswith("PASS") and len(lines) <= 24
    assert any(line.startswith("culprit  rank 5 on node 1") for line in lines)
    assert lines[-1].startswith(f"replay   epstress run {tmp_path}")
    addresses = set(
        re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    )
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

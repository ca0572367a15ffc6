"""How epstress starts, keeps and ends a server's processes. A stand-in takes the engine's place."""

import secrets
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.running import ROOT, command, merged
from tests.serving import SHORT, free_port, run_server
from tests.targets.server import stand_in


@pytest.fixture
def shared_file():
    path = Path("/dev/shm", f"stand-in-{secrets.token_hex(4)}")
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture
def start(shared_file):
    words = [sys.executable, stand_in.__file__, "--port", free_port(), "--shared-file", shared_file]
    return shlex.join(map(str, words))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids_of(result):
    return [row["pid"] for row in result.rows("ranks")]


def test_a_sound_server_is_kept_and_a_dead_one_is_cleared_away(
    cluster, tmp_path, start, shared_file
):
    def run(**changes):
        server = {"command": f"{start} --ranks 3"}
        return run_server(cluster, tmp_path, keep=True, server=server, **changes)

    healthy = run()
    healthy.assert_clean()
    assert (healthy["ranks"], healthy["server"]["reused"]) == (3, False)

    frozen = run(faults=[{"kind": "freeze", "rank": 2, "at": 0.1}], deadlines={"step": "2s"})
    assert frozen.finding == ("stall", [2]) and frozen["injected"]
    assert [row["event"] for row in frozen.rows("faults")] == ["armed", "fired", "undone"]
    assert frozen["server"]["coping"]["recovery_s"] is not None

    expect = {"culprit": {"rank": 1}, "server": {"exit_code": "nonzero"}}
    killed = run(faults=[{"kind": "kill", "rank": 1, "at": 0.1}], expect=expect)
    assert killed.finding == ("process_died", [1]) and pids_of(killed) == pids_of(healthy)
    assert killed["verdict"] == "fail" and "the server exited with 0" in killed["reason"]
    assert f"node 0: {shared_file}" in killed["server"]["coping"]["leftovers"]
    assert all(map(is_gone, pids_of(killed))) and not shared_file.exists()


def test_a_rank_that_is_ended_after_a_helper_has_died_is_not_blamed(cluster, tmp_path, start):
    pid_file = tmp_path / "helper"
    script = (
        f"(exec -a sglang::detokenizer sleep 600) & helper=$!; echo $helper > {pid_file}; "
        f"{start} & wait $helper; sleep 0.5; kill $(pgrep -n -P $!); wait"
    )
    kill = {
        "kind": "command",
        "at": 0.1,
        "inject": ["sh", "-c", f"kill $(cat {pid_file})"],
        "heal": ["true"],
    }
    changes = {"server": {"command": script}, "workload": {"duration": "1m"}, "faults": [kill]}
    result = run_server(cluster, tmp_path, **changes)
    assert result.finding == ("process_died", [])
    assert "sglang::detokenizer" in result["failure"]["message"]


def test_shared_memory_that_was_there_before_is_left_alone(cluster, tmp_path, start, shared_file):
    shared_file.touch()
    result = run_server(cluster, tmp_path, server={"command": f"exec env -i {start}"})
    result.assert_clean()
    assert shared_file.exists() and all(map(is_gone, pids_of(result)))


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo loading; echo 'ValueError: no such model'; echo bye; exit 1", "no such model"),
        ("no-such-engine serve", "no-such-engine: command not found"),
        ("echo waiting for a peer; sleep 600", "It last said: waiting for a peer"),
    ],
)
def test_a_server_that_never_comes_up_says_why(cluster, tmp_path, script, said):
    server = {"command": script, "port": free_port()}
    result = run_server(cluster, tmp_path, server=server, deadlines={"startup": "2s"})
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
    assert said in result["reason"]


def test_another_server_on_its_port_is_never_tested_instead(cluster, tmp_path):
    with stand_in.serving(stranger := stand_in.StandIn()) as url:
        server = {"command": "sleep 600", "port": int(url.rpartition(":")[2])}
        result = run_server(cluster, tmp_path, server=server, deadlines={"startup": "1s"})
    assert result["outcome"] == "not_started" and not stranger.seen


def test_a_killed_driver_leaves_no_process_and_no_shared_memory(tmp_path, start, shared_file):
    pid_file, path = tmp_path / "detached", tmp_path / "server.yaml"
    detached = f"setsid sleep 600 & echo $! > {pid_file}; "
    changes = {"server": {"command": detached + start}, "workload": {"duration": "10m"}}
    path.write_text(yaml.safe_dump(merged(SHORT, changes)))
    words = command("run", path, "--allow-commands", "--out", tmp_path)
    with subprocess.Popen(words, cwd=ROOT, stderr=subprocess.PIPE, text=True) as driver:
        assert any("running" in line for line in driver.stderr)
        pids = [child.pid for child in psutil.Process(driver.pid).children(recursive=True)]
        driver.kill()
    pids.append(int(pid_file.read_text()))
    end_s = time.monotonic() + 30
    while (shared_file.exists() or not all(map(is_gone, pids))) and time.monotonic() < end_s:
        time.sleep(0.05)
    assert all(map(is_gone, pids)) and not shared_file.exists()

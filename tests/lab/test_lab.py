"""`epstress lab` itself: what a command finds there, and that nothing is left."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from stress.lab.nodes import share_of_gpus
from tests.lab.harness import EPSTRESS
from tests.lab.test_switch import eventually


def in_describe_nodes():
    import ray

    @ray.remote(num_cpus=0)
    def describe():
        routes = subprocess.check_output(["cat", "/proc/net/route"], text=True).splitlines()[1:]
        return [
            socket.gethostname(),
            os.environ["EPSTRESS_LAB_NODE"],
            os.environ["EPSTRESS_DATA_INTERFACE"],
            sorted(route.split()[0] for route in routes),
            str(Path("/proc/self/ns/net").readlink()),
        ]

    ray.init()
    # The lab may still be bringing back a node that an earlier test killed.
    end_s = time.monotonic() + 90
    while sum(node["Alive"] for node in ray.nodes()) < 4 and time.monotonic() < end_s:
        time.sleep(0.1)
    places = [{f"node:{n['NodeManagerAddress']}": 0.01} for n in ray.nodes() if n["Alive"]]
    return sorted(ray.get([describe.options(resources=place).remote() for place in places]))


def test_each_node_has_its_own_name_and_network_and_no_way_out(lab4):
    nodes = lab4.call("tests.lab.test_lab", "in_describe_nodes")
    # One route each for the two networks leaves none for a default.
    expected = [[f"node{n}", str(n), "data0", ["control0", "data0"]] for n in range(4)]
    assert [node[:4] for node in nodes] == expected
    assert len({node[4] for node in nodes} | {str(Path("/proc/self/ns/net").readlink())}) == 5


def start_lab(*command, prefix=(), options=(), cwd=None):
    lab = [*prefix, *EPSTRESS, "lab", "--nodes", "2", *options, "--", *command]
    return subprocess.Popen(lab, stdout=subprocess.PIPE, text=True, cwd=cwd)


def test_without_root_a_signal_reaches_the_command_and_its_exit_code_returns(tmp_path):
    # In this user namespace we are an ordinary user with no capability.
    ordinary = ["unshare", "--map-user=1000", "--map-group=1000"]
    script = (
        "import os, signal, socket, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "try: socket.create_connection(('10.78.0.2', 9), timeout=0.5)\n"
        "except OSError as error: print(os.getcwd(), type(error).__name__, flush=True)\n"
        "time.sleep(60)"
    )
    standing = ["--fault", "{kind: partition, link: [0, 1]}"]
    lab = start_lab("python", "-c", script, prefix=ordinary, options=standing, cwd=tmp_path)
    assert lab.stdout.readline().split() == [str(tmp_path), "TimeoutError"]
    inside = psutil.Process(lab.pid).children(recursive=True)
    lab.send_signal(signal.SIGTERM)
    assert lab.wait(30) == 7
    assert len(inside) > 10
    assert not [process for process in inside if process.is_running()]
    assert not list(tmp_path.iterdir())


def test_nothing_survives_a_sigkill():
    lab = start_lab("sleep", "60")
    outer = psutil.Process(lab.pid)

    def inside():
        return outer.children(recursive=True)

    assert eventually(lambda: len(inside()) > 6, deadline_s=90)
    started = inside()
    lab.kill()
    lab.wait()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert eventually(lambda: not any(map(alive, started)))
    assert not Path("/run/epstress-lab").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", "0"], "not in the range"),
        (["--", "no-such-program"], "'no-such-program' is not a command"),
        (["--fault", "{kind: los}"], "Did you mean 'loss'?"),
        (["--fault", "{kind: partition, node: 2}"], "node: there is no node 2"),
        (["--fault", "{kind: partition, node: 1, step: 3}"], "stands from the start"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, message):
    done = subprocess.run([*EPSTRESS, "lab", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_supervisor_does_nothing_outside_its_namespaces():
    command = [sys.executable, "-m", "stress.lab.supervisor"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "only in the namespaces" in done.stderr


@pytest.mark.parametrize(
    ("gpus", "nodes", "shares"),
    [
        ("01234567", 2, ["0123", "4567"]),
        ("01234", 2, ["01", "23"]),
        ("01", 3, ["0", "1", "0"]),
        ("", 2, ["", ""]),
    ],
)
def test_gpus_are_shared_out(gpus, nodes, shares):
    assert ["".join(share_of_gpus(list(gpus), node, nodes)) for node in range(nodes)] == shares

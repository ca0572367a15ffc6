"""What runs inside the virtual machine: it builds the fabric, and calls functions on its nodes."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import time
from pathlib import Path

from stress.machine import inventory, perftest
from stress.machine.counters import NicReader, growth

_NEW_MOUNTS, _NEW_NETWORK, _BIND = 0x20000, 0x40000000, 0x1000
_LIBC = ctypes.CDLL(None)
_IN_MEMORY = "/run/probes"
_FORK = multiprocessing.get_context("fork")


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def on_nodes(function, arguments, env):
    """At once, each in a process of its own. `env` has more variables for some of the nodes."""
    calls = {}
    for node, values in arguments.items():
        ours, theirs = _FORK.Pipe(duplex=False)
        job = node, env.get(node, {}), function, values, theirs
        calls[node] = ours, _FORK.Process(target=_on_node, args=job)
        with theirs:
            calls[node][1].start()
    answers = {node: pipe.recv() for node, (pipe, _) in calls.items()}
    for _, process in calls.values():
        process.join()
    return answers


def _on_node(node, env, function, values, answers):
    with Path(f"/run/netns/node{node}").open() as namespace:
        assert _LIBC.setns(namespace.fileno(), _NEW_NETWORK) == 0
    assert _LIBC.unshare(_NEW_MOUNTS) == 0
    assert _LIBC.mount(b"/run/devices%d" % node, b"/sys/class/infiniband", None, _BIND, None) == 0
    os.environ.update(env)
    # While the machine waits for one of the host's files, its clock may jump to the next deadline.
    if function in (perftest.run_probes, signal_a_waiting_server):
        os.chroot(_IN_MEMORY)
        os.chdir("/")
    answers.send(function(*values))


def inventory_in_a_pod():
    """With the sysfs of its own network namespace, as the shared device plug-in leaves it."""
    shell("mount -t sysfs sysfs /sys")
    return inventory.take_inventory()


def counting(orders):
    """Node 0's probes, and what every counter gains while the nodes carry out their orders."""
    reader = NicReader()
    before = reader.sample()
    probes = on_nodes(perftest.run_probes, orders, {})
    return probes[0], growth(before, reader.sample())


def probe_processes():
    names = (_name(folder) for folder in Path("/proc").glob("[0-9]*"))
    return sorted(name for name in names if name.startswith(("ib_", "timeout")))


def _name(folder):
    """Empty for a process that has ended."""
    try:
        return (folder / "exe").readlink().name
    except OSError:
        return ""


def signal_a_waiting_server(order, number, wait_s):
    """The probe's processes before its parent gets the signal, and some time after."""
    parent = _FORK.Process(target=perftest.run_probes, args=([order],))
    parent.start()
    while parent.is_alive() and "ib_read_lat" not in (before := probe_processes()):
        time.sleep(0.1)
    os.kill(parent.pid, number)
    time.sleep(wait_s)
    after = probe_processes()
    os.kill(parent.pid, signal.SIGKILL)
    parent.join()
    return before, after


def main():
    os.environ["PATH"] = "/usr/sbin:/usr/bin:/sbin:/bin"
    subprocess.run(["sh", Path(__file__).with_name("fabric.sh"), _IN_MEMORY], check=True)
    # These ports claim 10 Gb/s, and do a hundredth of that.
    perftest.TRANSFER_S = 0.001
    (port,) = Path("/dev").glob("vport*")
    descriptor = os.open(port, os.O_RDWR)
    with os.fdopen(descriptor, "rb") as requests, os.fdopen(descriptor, "wb") as answers:
        answer = "ready"
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            function, values = pickle.load(requests)
            answer = function(*values)

"""The lab's network faults, seen through the probes. `in_*` functions run on the lab's head."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict

import pytest

from stress.errors import CannotStart
from stress.faults.actions.lab import LabLease, LabRequest, both_ways
from stress.lab import wiring
from stress.machine.probe import Responder, probe_all

HERE = "tests.lab.test_switch"
LISTEN = """
import socket, sys
listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
listener.bind((sys.argv[1], 7000))
listener.settimeout(0.4)
print(flush=True)
got = []
try:
    while True:
        got.append(int(listener.recv(16)))
except TimeoutError:
    print(got)
"""
SEND = """
import socket, sys, time
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for number in range(int(sys.argv[2])):
    sender.sendto(b"%d" % number, (sys.argv[1], 7000))
    time.sleep(0.001)
"""


def start(node, script, *arguments):
    command = wiring.on_node(node, [sys.executable, "-c", script, *map(str, arguments)])
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def arrivals(source, target, address=wiring.data_address, count=20):
    """Which of `count` numbered datagrams get from one node to another."""
    sender = start(source, "print(flush=True); input()\n" + SEND, address(target), count)
    sender.stdout.readline()
    listener = start(target, LISTEN.replace("0.4", "0.6"), address(target))
    listener.stdout.readline()
    sender.communicate("\n")
    return json.loads(listener.communicate()[0])


def in_one_way_partition():
    with LabLease(LabRequest("partition", ((1, 2),))) as lease:
        seen = {
            "cut": len(arrivals(1, 2)),
            "back": len(arrivals(2, 1)),
            "other": len(arrivals(1, 3)),
            "control": len(arrivals(1, 2, wiring.control_address)),
        }
    return seen | {"healed": len(arrivals(1, 2)), "dropped": lease.packets}


def test_a_one_way_partition_cuts_one_direction_of_the_data_network(lab4):
    seen = lab4.call(HERE, "in_one_way_partition")
    assert seen == {"cut": 0, "back": 20, "other": 20, "control": 20, "healed": 20, "dropped": 20}
    assert lab4.rules() == []


def in_arrivals_under(fields):
    with LabLease(LabRequest(paths=both_ways(0, 1), **fields)):
        return arrivals(0, 1, count=1000)


def test_loss_drops_its_fraction(lab4):
    # Six standard deviations either way.
    assert 613 < len(lab4.call(HERE, "in_arrivals_under", {"kind": "loss", "fraction": 0.3})) < 787


def test_a_flap_drops_in_stretches(lab4):
    got = lab4.call(HERE, "in_arrivals_under", {"kind": "flap", "down_s": 0.1, "up_s": 0.1})
    gaps = [after - before - 1 for before, after in zip(got, got[1:], strict=False)]  # noqa: RUF007
    assert len(got) > 100
    assert 1 <= sum(gap > 0 for gap in gaps) < 30
    assert max(gaps) > 10


def in_probes():
    responder = Responder(wiring.data_address(0))
    script = (
        "import dataclasses, json, sys; from stress.machine.probe import probe_all\n"
        "probe = probe_all([(sys.argv[1], (sys.argv[2], int(sys.argv[3])))])[0]\n"
        "print(json.dumps(dataclasses.asdict(probe)))"
    )
    with (
        LabLease(LabRequest("throttle", ((1, 0),), rate_bytes_per_s=1e6)),
        LabLease(LabRequest("throttle", ((2, 0),), rate_bytes_per_s=1e5)),
        LabLease(LabRequest("partition", ((0, 3),))),
    ):
        probers = [start(n, script, wiring.data_address(n), *responder.address) for n in (1, 2, 3)]
        broken = [json.loads(prober.communicate()[0]) for prober in probers]
    healed = json.loads(
        start(1, script, wiring.data_address(1), *responder.address).communicate()[0]
    )
    responder.close()
    closed = probe_all([(wiring.data_address(0), responder.address)])[0]
    return [*broken, healed, asdict(closed)]


def test_probes_measure_throttles_and_find_a_partition(lab4):
    fast, slow, cut, healed, closed = lab4.call(HERE, "in_probes")
    assert 4e5 < fast["bytes_per_s"] < 1.2e6
    assert 4e4 < slow["bytes_per_s"] < 1.3e5
    assert cut["reachable"] is False
    assert healed["bytes_per_s"] > 3e6
    assert closed["reachable"] is None
    assert lab4.rules() == []


def states(node):
    with_state = []
    for pid in wiring.processes_on(node):
        with open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
            with_state.append(stat.read().rpartition(") ")[2][0])
    return set(with_state)


def rules():
    listing = "PATH=$PATH:/usr/sbin; nft list ruleset; tc qdisc show | grep -v noqueue"
    command = ["nsenter", "--target=1", "--net", "sh", "-c", listing]
    return subprocess.run(command, capture_output=True, text=True).stdout


def eventually(condition, deadline_s=20):
    end_s = time.monotonic() + deadline_s
    while not condition() and time.monotonic() < end_s:
        time.sleep(0.05)
    return bool(condition())


def in_holder_killed():
    script = (
        "from stress.faults.actions.lab import *\n"
        "held = [LabLease(LabRequest('throttle', both_ways(1, 2), rate_bytes_per_s=1e3)),"
        " LabLease(LabRequest('flap', both_ways(0, 1), down_s=9, up_s=9)),"
        " LabLease(LabRequest('freeze_node', node=3))]\n"
        "print(flush=True); input()"
    )
    holder = start(1, script)
    holder.stdout.readline()
    during = [eventually(lambda: states(3) == {"T"}), "htb" in rules(), "drop" in rules()]
    os.kill(holder.pid, signal.SIGKILL)
    return [*during, eventually(lambda: "T" not in states(3)), eventually(lambda: not rules())]


def test_faults_heal_when_their_holder_is_killed(lab4):
    assert lab4.call(HERE, "in_holder_killed") == [True] * 5


def in_timed():
    lease = LabLease(LabRequest("partition", both_ways(0, 1), duration_s=0.3))
    return [eventually(lease.ended), rules()]


def test_a_fault_with_a_duration_ends_by_itself(lab4):
    assert lab4.call(HERE, "in_timed") == [True, ""]


def in_refusal(fields):
    try:
        LabLease(LabRequest(**fields))
    except CannotStart as error:
        return str(error)
    return "applied"


def test_the_lab_refuses_a_node_that_it_lacks_and_its_head(lab4):
    assert "no node 4" in lab4.call(HERE, "in_refusal", {"kind": "loss", "paths": [[0, 4]]})
    assert "the head" in lab4.call(HERE, "in_refusal", {"kind": "kill_node", "node": 0})


def test_network_faults_are_refused_outside_a_lab(monkeypatch):
    monkeypatch.delenv("EPSTRESS_LAB_NODE", raising=False)
    with pytest.raises(CannotStart, match="only inside `epstress lab`"):
        LabLease(LabRequest("partition", both_ways(0, 1)))

"""The RDMA probe, doctor's readers and the proof of transport, on real verbs: `make test-rdma`.

The file's name keeps it out of `make test`.
"""

import io
import json
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

from stress.analysis.conclusion import conclude
from stress.analysis.health import check_up
from stress.analysis.stored_evidence import dump_evidence, load_evidence
from stress.analysis.transport import Meter, Observed, transport_of
from stress.campaign.isolate import conclusion as isolation
from stress.launch.addresses import data_network
from stress.machine.inventory import take_inventory
from stress.machine.perftest import LIMIT_S, Check, Order
from stress.machine.rdma_endpoints import find_rails
from stress.report.terminal import doctor
from stress.runner import link_probe
from stress.scenario.loading import parse_scenario
from tests.made_up_fabric import stalled
from tests.rdma import guest

HOSTS = ["node0", "node1", "node2"]
NODES = range(len(HOSTS))
SCENARIO = "{name: hung, backend: deepep, topology: {nodes: 3, ranks_per_node: 8}}"


class Fleet:
    """Takes the calls that a run makes to its agents into the machine."""

    nodes = NODES
    infos = tuple(SimpleNamespace(address=f"10.0.0.{node + 1}") for node in NODES)

    def __init__(self, machine):
        self._machine = machine

    def call(self, method, arguments, timeout_s, check):
        assert method == "execute"
        (function,) = {values[0] for values in arguments.values()}
        if function is data_network:
            return {node: (f"10.1.0.{node + 1}", "eth0") for node in arguments}
        return self._machine.call(function, {n: values[1:] for n, values in arguments.items()})


@pytest.fixture(scope="module")
def inventories(booted):
    found = booted.call(take_inventory, dict.fromkeys(NODES, ()))
    return {HOSTS[node]: found[node] for node in NODES}


@pytest.fixture
def probe(machine, inventories, monkeypatch):
    """Probes as a stalled run does, and gives what blame, doctor and isolate make of that."""
    # The budget is in this host's time, which says nothing of the machine's.
    monkeypatch.setattr(link_probe, "RDMA_BUDGET_S", 3600)

    def run(*overrides):
        scenario = parse_scenario(SCENARIO, "the test", overrides)
        record = SimpleNamespace(domains=HOSTS, gpus={})
        probes = link_probe.LinkProbe(scenario, Fleet(machine), record, lambda: None)
        survey = probes.rdma(lambda: None)
        culprit = conclude(load_evidence(dump_evidence(stalled(3, survey)))).culprit
        checkup = check_up(inventories, {}, survey, must_probe=True)
        console = Console(file=io.StringIO(), width=300)
        doctor.show(checkup, console, devices=False)
        print(console.file.getvalue(), *culprit.evidence, sep="\n")
        paths = json.loads(json.dumps(doctor.document(checkup)))["rdma"]["paths"]
        isolated = isolation.conclude(HOSTS, [], 2.0, probed=checkup.fabric.findings)
        return SimpleNamespace(
            culprit=(culprit.kind, culprit.nodes),
            said="\n".join(culprit.evidence),
            verdict=checkup.verdict,
            printed=console.file.getvalue(),
            paths=paths,
            unsound={"-".join(p["hosts"]): p["state"] for p in paths if p["state"] != "sound"},
            drain=[finding.hosts for finding in isolated.drain],
            suspects=[finding.hosts for finding in isolated.suspects],
        )

    return run


def test_healthy_links_are_cleared_with_their_latency_and_bandwidth(probe):
    seen = probe("env={NVSHMEM_HCA_LIST: '^mlx5_0', NVSHMEM_IB_TRAFFIC_CLASS: '106'}")
    assert (seen.verdict, seen.unsound, seen.drain, seen.suspects) == ("pass", {}, [], [])
    assert seen.culprit == ("unknown", ())
    assert "NVSHMEM_HCA_LIST and NVSHMEM_IB_TRAFFIC_CLASS, cleared 6 of 6 paths" in seen.said
    for path in seen.paths:
        assert path["ports"] == [f"rxe{host[-1]}:1" for host in path["hosts"]]
        assert 1e-6 < path["round_trip_s"] < 0.1
        assert 1e6 < path["bytes_per_s"] < 1e9


@pytest.mark.parametrize(
    ("ends", "netem", "state"),
    [((1, 2), "loss 100%", "dead"), ((0, 2), "loss 10%", "lossy"), ((0, 1), "rate 5mbit", "slow")],
)
def test_a_bad_link_is_named_and_the_others_are_cleared(machine, probe, ends, netem, state):
    machine.spoil(*ends, netem)
    machine.spoil(*reversed(ends), netem)
    seen = probe()
    one, other = (HOSTS[node] for node in ends)
    assert seen.unsound == {f"{one}-{other}": state, f"{other}-{one}": state}
    assert seen.culprit == ("link", ends)
    assert f"{state}, from node " in seen.said
    assert "cleared 4 of 6 paths" in seen.said
    assert (seen.verdict, seen.drain, seen.suspects) == ("fail", [(one, other)], [])
    assert f"error  {one}, {other}: {state}, from " in seen.printed


def test_a_switch_that_drops_large_packets_is_no_dead_link(machine, probe):
    # Those whose IP length is 4096 or more. Soft-RoCE locks up if its own interface drops them.
    machine.spoil(0, 1, "loss 100%", match="match u16 0x1000 0x1000 at 2")
    seen = probe()
    assert seen.unsound == {"node0-node1": "wrong_mtu"}
    assert "but those of 1024 bytes arrive" in seen.said
    assert (seen.culprit, seen.drain, seen.suspects) == (("unknown", ()), [], [("node0", "node1")])


def test_a_gid_on_a_network_that_leads_nowhere_is_no_dead_link(machine, probe):
    machine.change(
        "ip address add 10.9.0.1/32 dev nic0; ip rule add pref 10 to 10.9.0.1 prohibit;"
        "ip rule add pref 11 from 10.9.0.1 prohibit",
        undo="ip address del 10.9.0.1/32 dev nic0; ip rule del pref 10; ip rule del pref 11",
    )
    machine.env = {0: {"NVSHMEM_IB_ADDR_RANGE": "10.9.0.0/16"}}
    seen = probe()
    assert seen.unsound["node1-node0"] == seen.unsound["node2-node0"] == "wrong_gid"
    assert "dead" not in seen.unsound.values()
    assert "to GID 2 (RoCE v2, 10.9.0.1), but " in seen.said
    assert (seen.culprit, seen.drain, seen.suspects) == (("unknown", ()), [], [("node0",)])


def test_a_gid_index_that_no_port_has_is_named(probe):
    seen = probe("env.NVSHMEM_IB_GID_INDEX=3")
    assert list(seen.unsound.values()) == ["wrong_gid"] * 6
    assert "rxe0:1 has no GID 3, but has GID 1 (RoCE v2, 10.0.0.1)" in seen.printed
    assert (seen.verdict, seen.culprit, seen.drain) == ("fail", ("unknown", ()), [])


def test_nothing_is_cleared_without_perftest(machine, probe):
    machine.env = {node: {"PATH": "/usr/sbin"} for node in NODES}
    seen = probe()
    assert (seen.verdict, seen.paths, seen.culprit) == ("inconclusive", [], ("unknown", ()))
    assert (
        "RDMA was not probed on node 0, node 1, node 2: ib_read_lat is not installed" in seen.said
    )
    assert "cleared no path" in seen.printed


def test_doctor_reads_a_real_port(inventories):
    (port,) = inventories["node1"].rdma_ports
    assert (port.name, port.state, port.link_layer) == ("rxe1:1", "ACTIVE", "Ethernet")
    assert (port.interface, port.mtu, port.usable) == ("nic1", 9000, True)
    assert [(gid.index, str(gid.ip)) for gid in port.gids if gid.routable] == [(1, "10.0.0.2")]
    assert check_up(inventories, {}).findings == []


def test_a_port_with_no_counters_is_a_warning(machine):
    checkup = check_up({"pod": machine.call(guest.inventory_in_a_pod, {0: ()})[0]}, {})
    (finding,) = [one for one in checkup.findings if "counters" in one.message]
    assert (checkup.verdict, finding.severity) == ("pass", "warning")
    assert finding.message.startswith("there are no counters for rxe0:1, rxe1:1, rxe2:1, so no run")


def server_order(machine, check):
    rails = machine.call(find_rails, dict.fromkeys((0, 1), (None, {})))
    return Order(
        check=check, local=rails[1].endpoints[0], remote=rails[0].endpoints[0], tcp_port=7000
    )


def test_a_port_that_counts_no_bytes_proves_no_transport(machine):
    """Soft-RoCE's packets also pass through its interface, where they look like a socket's."""
    server = server_order(machine, Check.TRANSFER)
    # A transfer's size follows the line rate, and a proof takes 4 MiB.
    local, remote = (replace(end, rate_gbps=40) for end in (server.local, server.remote))
    server = replace(server, local=local, remote=remote)
    client = replace(server, local=server.remote, remote=server.local, server="10.1.0.2")
    (sent,), gains = machine.run(guest.counting, {0: ([client],), 1: ([server],)})
    assert sent.finished
    (port,) = [gain for gain in gains if gain.nic == "rxe1:1"]
    assert set(port.counters) == {"retransmits", "sequence_errors", "link_errors"}
    (due,) = [gain.counters["received_bytes"] for gain in gains if gain.nic == "nic1"]
    assert due > 4 * 2**20
    meters = [Meter(host, None, True, {"socket": due}) for host in HOSTS[:2]]
    shape = ["backend=nccl", "topology={nodes: 2, ranks_per_node: 1}"]
    scenario = parse_scenario(SCENARIO, "the test", shape)
    carrier = transport_of(
        scenario, {0: "a", 1: "b"}, Observed(meters, np.array([[0, due], [0, 0]]))
    )
    assert (carrier.name, carrier.proved) == ("unknown", False)
    assert "RDMA is not counted there" in carrier.evidence


@pytest.mark.parametrize(("number", "wait_s"), [(signal.SIGKILL, 1), (signal.SIGSTOP, LIMIT_S + 1)])
def test_no_probe_outlives_an_agent_that_is_killed_or_frozen(machine, number, wait_s):
    order = server_order(machine, Check.REACH)
    before, after = machine.call(guest.signal_a_waiting_server, {1: (order, number, wait_s)})[1]
    assert (before, after) == (["ib_read_lat", "timeout"], [])

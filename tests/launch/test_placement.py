import socket

import pytest

from stress.campaign.isolate.workload import on_hosts
from stress.errors import BadInput, CannotStart
from stress.launch import addresses
from stress.launch.cluster import Cluster
from stress.launch.hosts import Host, named, workers
from stress.launch.placement import _bundles, what_is_missing
from stress.scenario.loading import parse_scenario
from tests.running import scenario


def host(name, gpus=8, **fields):
    return Host(id=f"id-{name}", name=name, address=f"ip-{name}", gpus=gpus, cpus=4, **fields)


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ({"hosts": ["a"]}, "names 1 hosts, and there are 2 nodes"),
        ({"hosts": ["a", "a"]}, "a is named twice"),
        ({"hosts": ["a", "b"], "colocate": True}, "colocate takes one"),
        ({"nvlink_domain": 3}, "multiple of ranks_per_node, 2"),
    ],
)
def test_a_topology_that_cannot_be_placed_is_refused(topology, message):
    with pytest.raises(BadInput, match=message):
        scenario(topology=topology)


def test_hosts_give_the_number_of_nodes_and_labels_are_text():
    topology = parse_scenario("topology: {hosts: [a, b, 7], labels: {new: true}}", "x").topology
    assert (topology.nodes, topology.hosts, topology.labels) == (3, [*"ab7"], {"new": "true"})


def test_a_bundle_takes_all_of_a_host():
    hosts = [host("head", 0), host("a"), host("b"), host("small", 4)]
    assert _bundles(scenario(backend="nccl"), [], hosts) == [{"GPU": 8}] * 2
    pinned = [{"GPU": 4, "node:ip-small": 0.001}, {"GPU": 8, "node:ip-a": 0.001}]
    assert _bundles(scenario(backend="nccl"), [hosts[3], hosts[1]], hosts) == pinned


def test_the_message_says_what_each_host_lacked():
    pool = {"labels": {"pool": "new"}}
    wanted = scenario(backend="nccl", topology={"ranks_per_node": 8, **pool})
    hosts = [host("a", **pool), host("b", **pool), host("c", 7, **pool), host("d")]
    free = {"id-a": {"GPU": 8}, "id-b": {"GPU": 3}, "id-c": {"GPU": 7}, "id-d": {"GPU": 8}}
    assert what_is_missing(wanted, [{"GPU": 8}] * 2, hosts, free).endswith(
        "1 of the 2 hosts needed, each with 8 free GPUs "
        "(free: a; GPUs in use: b; only 7 of 8 GPUs: c; no label pool=new: d)."
    )


def test_a_bare_head_is_no_worker_but_a_host_that_lost_its_gpus_is():
    hosts = [host("head", 0, is_head=True), host("a"), host("b", 0)]
    assert workers(hosts) == hosts[1:]
    with pytest.raises(CannotStart, match="named already"):
        named(["a", "ip-a"], hosts)


def test_a_key_that_needs_a_cluster_is_not_ignored_without_one(run):
    result = run(topology={"hosts": ["a", "b"]})
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
    assert "--set topology.hosts=null" in result["reason"]


def test_an_address_where_nothing_listens_fails_without_ray_retrying(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(CannotStart, match=f"reached at {address}: .*Connection refused"):
            Cluster(address).connect()
    for bad, message in (("head", "HOST:PORT"), ("a:b", "HOST:PORT"), ("http://h:8265", "Jobs")):
        with pytest.raises(BadInput, match=message):
            Cluster(bad)


@pytest.mark.parametrize(
    ("declared", "setting", "expected"),
    [
        (None, None, "eth0"),
        ("ib1", None, "ib1"),
        ("10.2.0.0/16", None, "ib1"),
        (None, "ib", "ib0"),
        (None, "=ib1", "ib1"),
        (None, "^eth,docker", "ib0"),
        ("ib1", "ib", "ib1"),
        ("ib1", "eth", "Change one of them"),
        ("ib2", None, r"no data interface ib2 .* ib0 \(10.1.0.1\)"),
    ],
)
def test_the_data_interface_is_the_one_that_the_library_will_use(
    declared, setting, expected, monkeypatch
):
    here = {"lo": "127.0.0.1", "eth0": "10.0.0.1", "ib0": "10.1.0.1", "ib1": "10.2.0.1"}
    monkeypatch.setattr(addresses, "interface_addresses", lambda: here)
    monkeypatch.setattr(addresses, "data_network", lambda: (here["eth0"], "eth0"))
    for variable in (addresses.VARIABLE, "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(variable, raising=False)
    env = {"NCCL_SOCKET_IFNAME": setting} if setting else {}
    wanted = scenario(backend="nccl", topology={"data_interface": declared}, env=env)
    if expected in here:
        assert addresses.data_network_for(wanted) == (here[expected], expected)
    else:
        with pytest.raises(CannotStart, match=expected):
            addresses.data_network_for(wanted)


def test_a_scenario_is_cut_down_for_isolate_with_its_imbalance_and_without_its_faults():
    large = scenario(
        topology={"nodes": 4, "nvlink_domain": 4},
        require={"hosts": 4, "transport": "rdma"},
        workload={
            "tokens_per_rank": [4, 0, 5, 6, 7, 99, 8, 9],
            "routing": {"kind": "hot_rank", "rank": 7},
        },
        faults=[{"kind": "kill", "rank": 7}],
        expect={"failure": "process_died"},
    )
    alone, pair = on_hosts(large, ["a"]), on_hosts(large, ["a", "b"])
    assert (alone.tokens, pair.tokens) == ([99, 0], [99, 0, 9, 4])
    assert (pair.workload.routing.rank, pair.faults, pair.expect.a_failure) == (3, [], False)
    assert (alone.require.transport, pair.require.transport, pair.require.hosts) == (
        None,
        "rdma",
        None,
    )

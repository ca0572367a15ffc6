"""Placement, doctor and isolate on a real Ray cluster of four nodes.

The functions whose names start with `on_head` run inside the lab.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stress.faults.actions.lab import LabLease, LabRequest, both_ways
from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.inventory import examine
from tests.lab.harness import EPSTRESS
from tests.running import Result, Runner

HERE = "tests.lab.test_cluster"
HOSTS = [f"node{node}" for node in range(4)]


@pytest.fixture
def lab(lab4):
    """This file is the first to use it, so no node of it has been killed yet."""
    return lab4


def on_head_run(out, *scenarios):
    with Cluster() as cluster:
        return [Runner(cluster, out)(**changes) for changes in scenarios]


def on_head_isolate(out, throttled_paths):
    with contextlib.ExitStack() as faults:
        if throttled_paths:
            faults.enter_context(
                LabLease(LabRequest("throttle", throttled_paths, rate_bytes_per_s=1e6))
            )
        # These deadlines leave a busy machine room. No fault here makes a trial wait for one.
        settings = ["deadlines={step: 60s}", "model.layers=1", "workload.duration=0.6s"]
        options = [f"--set={setting}" for setting in (*settings, "workload.tokens_per_rank=32")]
        command = [*EPSTRESS, "isolate", "--json", "--out", out, *options]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return done.returncode, json.loads(done.stdout)


def test_ranks_go_where_hosts_says_and_sockets_do_not_pass_for_rdma(lab, tmp_path):
    # A back end that epstress does not know, so only the counters can say what it sends over.
    unknown = {
        "backend": "stress.backends.collective.direct:GlooDirect",
        "topology": {"hosts": ["node3", "10.77.0.2"], "data_interface": "10.78.0.0/24"},
        "model": {"hidden": 2048},
        "workload": {"tokens_per_rank": 128},
    }
    scenarios = [{**unknown, "require": {"transport": name}} for name in ("rdma", "tcp")]
    rdma, tcp = map(Result, lab.call(HERE, "on_head_run", str(tmp_path), *scenarios))
    assert (rdma["verdict"], rdma["outcome"]) == ("fail", "clean"), rdma["reason"]
    assert rdma["reason"] == "require.transport is rdma, and the run had tcp"
    assert " received 0 B by rdma" in rdma["transport_evidence"]
    tcp.assert_clean()
    places = [(row["host"], row["nic"]) for row in tcp.rows("ranks")]
    assert places == [("node3", "data0")] * 2 + [("node1", "data0")] * 2


def test_a_placement_that_cannot_be_had_says_what_was_missing(lab, tmp_path):
    cases = {
        "4 of the 5 hosts needed": {"topology": {"nodes": 5}},
        "(no label pool=new: node0, node1, node2, node3)": {
            "topology": {"labels": {"pool": "new"}}
        },
        "no live host node9": {"topology": {"hosts": ["node0", "node9"]}},
        "2 free GPUs (no GPU: node0, ": {"backend": "nccl"},
    }
    scenarios = [{**changes, "deadlines": {"placement": "0.3s"}} for changes in cases.values()]
    results = lab.call(HERE, "on_head_run", str(tmp_path), *scenarios)
    for said, result in zip(cases, results, strict=True):
        assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
        assert said in result["reason"]


def on_head_without_the_package(folder):
    import ray

    Path(folder, "sitecustomize.py").write_text("import sys; sys.modules['stress'] = None")
    ray.init(runtime_env={"env_vars": {"PYTHONPATH": folder}})
    return on_head_run(folder, {"topology": {"nodes": 1}})[0]


def test_a_node_that_lacks_the_package_is_told_how_to_get_it(lab, tmp_path):
    result = lab.call(HERE, "on_head_without_the_package", str(tmp_path))
    assert result["outcome"] == "not_started"
    assert "cannot import stress. Install epstress" in result["reason"]


def test_doctor_asks_every_node(lab):
    result = json.loads(lab.output(*EPSTRESS, "doctor", "--json"))
    assert (result["verdict"], result["odd_hosts"]) == ("pass", [])
    data = {
        node["host"]: one["address"]
        for node in result["nodes"]
        for one in node["interfaces"]
        if one["name"] == "data0"
    }
    assert data == {host: f"10.78.0.{node + 1}" for node, host in enumerate(HOSTS)}


def test_isolate_accuses_nobody_in_a_healthy_lab(lab, tmp_path):
    code, result = lab.call(HERE, "on_head_isolate", str(tmp_path), [])
    assert (code, result["drain"], result["suspects"]) == (0, [], []), result
    assert result["pairs_tested"] == 6
    assert json.loads(Path(result["path"], "isolate.json").read_text()) == result


def test_isolate_finds_a_throttled_link_and_a_bad_node(lab, tmp_path):
    paths = [*both_ways(0, 2), *(path for peer in (0, 2, 3) for path in both_ways(1, peer))]
    code, result = lab.call(HERE, "on_head_isolate", str(tmp_path), paths)
    drain = [(finding["kind"], finding["hosts"]) for finding in result["drain"]]
    assert drain == [("node", ["node1"]), ("link", ["node0", "node2"])], result
    assert (code, result["suspects"], result["untested"]) == (1, [], [])


def on_head_with_a_dead_node(out):
    """The lab restarts a killed node, so it is a fifth raylet that dies."""
    import psutil
    import ray

    ray.init()
    rename = (
        "import os, socket, sys; socket.sethostname('extra'); os.execv(sys.argv[1], sys.argv[1:])"
    )
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
    start += [f"--address={os.environ['RAY_ADDRESS']}", "--node-ip-address=10.77.0.1"]
    start += ["--object-store-memory=80000000", "--dashboard-agent-listen-port=0"]
    start += ['--labels={"extra": "yes"}']
    node = psutil.Popen(["unshare", "--uts", sys.executable, "-c", rename, *start], stdout=2)

    def await_extra(alive):
        while not any(
            n["NodeManagerHostname"] == "extra" and n["Alive"] == alive for n in ray.nodes()
        ):
            time.sleep(0.1)

    await_extra(alive=True)
    labelled = on_head_run(out, {"topology": {"nodes": 1, "labels": {"extra": "yes"}}})[0]
    for process in [node, *node.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    await_extra(alive=False)
    with Cluster() as cluster:
        checkup = examine(cluster, None, 120, Interrupt())
    return labelled["placement"], checkup.verdict, checkup.silent


def test_a_label_picks_its_host_and_a_host_that_died_is_no_pass(lab, tmp_path):
    """Last, since Ray remembers the dead host."""
    placement, verdict, silent = lab.call(HERE, "on_head_with_a_dead_node", str(tmp_path))
    assert [place["host"] for place in placement] == ["extra"]
    assert (verdict, list(silent)) == ("inconclusive", ["extra"])

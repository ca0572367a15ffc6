import io
import json
import shutil
from dataclasses import astuple, replace

import pytest
from rich.console import Console

from stress.analysis.health import check_up
from stress.machine import inventory
from stress.machine.gpus import Gpus
from stress.machine.rdma_endpoints import Rails
from stress.report.terminal import doctor
from tests.made_up_fabric import rails, survey_of


@pytest.fixture
def trees(make_tree):
    return {f"gpu{n}": make_tree().server(roce=True) for n in range(4)}


@pytest.fixture
def examine(monkeypatch):
    def read(tree):
        monkeypatch.setattr(inventory, "read_gpus", tree.read_gpus)
        return inventory.take_inventory(tree.root)

    return lambda trees, silent=(): check_up(
        {host: read(tree) for host, tree in trees.items()}, dict(silent)
    )


def printed(checkup, devices=False):
    console = Console(file=io.StringIO(), width=200)
    doctor.show(checkup, console, devices)
    return console.file.getvalue()


def test_like_healthy_nodes_pass_with_no_finding(trees, examine):
    checkup = examine(trees)
    assert (checkup.verdict, checkup.findings, checkup.differences) == ("pass", [], [])
    assert "4 x 400 Gb/s Ethernet" in printed(checkup)
    assert "mlx5_3:1 (PCIe switch)" in printed(checkup, devices=True)
    assert len(json.loads(json.dumps(doctor.document(checkup)))["nodes"]) == 4


@pytest.mark.parametrize(
    ("path", "text", "line"),
    [
        ("sys/class/infiniband/mlx5_1/ports/1/rate", "200 Gb/sec (2X NDR)", "1 x 200 Gb/s"),
        ("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN", "3 x 400 Gb/s"),
        ("sys/class/net/eth3/mtu", 1500, "1500, 9000"),
    ],
)
def test_the_node_that_differs_is_named(trees, examine, path, text, line):
    trees["gpu2"].write(path, text)
    checkup = examine(trees)
    assert (checkup.verdict, checkup.odd_hosts) == ("fail", ["gpu2"])
    assert f"! gpu2: {line}" in printed(checkup)


def test_two_nodes_that_differ_have_no_odd_one(trees, examine):
    trees["gpu0"].gpus.pop()
    checkup = examine({host: trees[host] for host in ("gpu0", "gpu1")})
    assert (checkup.verdict, checkup.odd_hosts) == ("fail", [])
    assert "! gpu0: 3 x NVIDIA H100" in printed(checkup)
    assert "! gpu1: 4 x NVIDIA H100" in printed(checkup)


def test_a_shifted_gid_index_is_shown_but_does_not_fail(trees, examine):
    trees["gpu1"].port("mlx5_0", "gids/2", "0000" + ":0000" * 7)
    checkup = examine(trees)
    assert checkup.verdict == "pass"
    assert [(one.fact, *one.values.values()) for one in checkup.differences] == [
        ("RDMA GIDs", ["gpu1"])
    ]


@pytest.mark.parametrize(
    ("change", "severity", "words"),
    [
        ({"nvlinks_up": 17}, "error", "17 NVLinks up"),
        ({"throttling": ("thermal (hardware)",)}, "error", "throttled"),
        ({"throttling": ("power cap",)}, "warning", "power cap"),
        ({"uncorrected_ecc_errors": 2}, "error", "ECC"),
        ({"row_remap": "pending"}, "error", "pending"),
        ({"fabric_state": "in progress"}, "error", "fabric"),
        ({"pcie_width": 8, "pcie_max_width": 16}, "warning", "x8"),
        ({"error": "GPU is lost"}, "error", "GPU is lost"),
        ({"nvlink_domain": "u.1"}, "warning", "IMEX"),
    ],
)
def test_a_sick_gpu_is_found_on_a_lone_node(trees, examine, change, severity, words):
    tree = trees["gpu0"]
    tree.gpus[1] = replace(tree.gpus[1], **change)
    checkup = examine({"gpu0": tree})
    ((found, message),) = [(one.severity, one.message) for one in checkup.findings]
    assert (found, words in message) == (severity, True)
    assert checkup.verdict == ("fail" if severity == "error" else "pass")


def test_ibgda_needs_the_driver_options_or_gdrcopy(trees, examine):
    trees["gpu0"].write("proc/driver/nvidia/params", 'EnableStreamMemOPs: 1\nRegistryDwords: ""')
    assert ["IBGDA" in one.message for one in examine(trees).findings] == [True]
    trees["gpu0"].write("dev/gdrdrv", "")
    assert examine(trees).findings == []


@pytest.mark.parametrize(("ipc_lock", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_small_memlock_matters_only_without_ipc_lock(trees, examine, ipc_lock, verdict):
    node = examine(trees).nodes["gpu0"]
    needs = replace(node.prerequisites, memlock_bytes=65536, ipc_lock=ipc_lock)
    assert check_up({"a": replace(node, prerequisites=needs)}, {}).verdict == verdict


def test_a_driver_that_does_not_answer_is_not_a_cpu_node(tree, examine):
    tree.read_gpus = lambda: Gpus(error="Driver/library version mismatch")
    assert examine({"a": tree}).verdict == "pass"
    tree.write("dev/nvidiactl", "")
    assert examine({"a": tree}).verdict == "fail"


def test_a_silent_node_is_inconclusive(trees, examine):
    checkup = examine(trees, {"gpu9": "no answer in 60 s"})
    assert (checkup.verdict, checkup.reason) == ("inconclusive", "no answer from gpu9")


def test_an_active_port_with_no_counters_is_a_warning(trees, examine):
    shutil.rmtree(trees["gpu1"].root / "sys/class/infiniband/mlx5_2/ports/1/counters")
    checkup = examine(trees)
    ((host, severity, message),) = map(astuple, checkup.findings)
    assert (checkup.verdict, host, severity) == ("pass", "gpu1", "warning")
    assert message.startswith("there are no counters for mlx5_2:1,")


@pytest.mark.parametrize(
    ("deep_ep", "hosts", "warnings"),
    [("1.2.1+309785a", "ab", 2), ("1.2.1+309785a", "a", 0), ("1.2.1+567632d", "ab", 0)],
)
def test_a_known_bad_pair_of_versions_is_a_warning(trees, examine, deep_ep, hosts, warnings):
    libraries = {"deep-ep": deep_ep, "nvidia-nvshmem-cu12": "3.5.19"}
    node = replace(examine(trees).nodes["gpu0"], libraries=libraries)
    checkup = check_up(dict.fromkeys(hosts, node), {})
    assert checkup.verdict == "pass"
    assert ["Use NVSHMEM 3.4.5" in one.message for one in checkup.findings] == [True] * warnings


@pytest.mark.parametrize(("must_probe", "verdict"), [(False, "pass"), (True, "inconclusive")])
def test_links_that_were_not_probed_are_said_not_to_be_cleared(trees, examine, must_probe, verdict):
    survey = survey_of([rails()] * 3 + [Rails(gap="ib_read_lat is not installed")])
    checkup = check_up(examine(trees).nodes, {}, survey, must_probe)
    assert checkup.verdict == verdict
    assert checkup.reason == "no error on 4 nodes; some RDMA paths are not cleared"
    assert "RDMA was not probed on gpu3: ib_read_lat is not installed" in printed(checkup)

import contextlib
import ctypes
import shutil
import subprocess
import sys
import types

import pynvml
import pytest

from stress.machine import gpus
from stress.machine.affinity import Affinity, nearest_ports
from stress.machine.counters import NicReader, NicSample, growth
from stress.machine.inventory import kubernetes_node, take_inventory
from stress.machine.nics import interface_address, interfaces, rdma_ports
from stress.machine.xids import XidWatcher, parse_kernel_log

SLOT = "pci0000:00/0000:00:01.0/0000:01:00.0"
KERNEL_LOG = """\
6,339,5140900,-;NET: Registered protocol family 10
4,340,7000000,-;NVRM: Xid (PCI:0000:3B:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen
 SUBSYSTEM=pci
12,341,8000000,-;NVRM: Xid (PCI:0000:3b:00): 48, written by a program
4,342,9000000,-,caller=T77;NVRM: Xid (PCI:0009:01:00 GPU-I:05): 43, pid=7, name=python, Ch 08
4,343,9500000,-;NVRM: Xid (0000:03:00): 13, Graphics Exception
"""


def by_nic(samples):
    return {sample.nic: sample for sample in samples}


def test_an_infiniband_port(tree):
    tree.hca("mlx5_10", SLOT, rate="2.5 Gb/sec (1X SDR)", up=False)
    tree.hca("mlx5_2", "pci0000:00/0000:00:02.0/0000:02:00.0")
    good, bad = rdma_ports(tree.root)
    assert (good.name, good.active, good.rate_gbps, good.pci) == (
        "mlx5_2:1",
        True,
        400,
        "0000:02:00.0",
    )
    assert (good.interface, good.mtu, good.firmware, good.usable) == (
        "ib2",
        4092,
        "28.39.1002",
        True,
    )
    assert [gid.index for gid in good.gids] == [0]
    assert (bad.state, bad.physical_state, bad.rate_gbps) == ("DOWN", "Polling", 2.5)


def test_a_roce_port_lists_its_used_gids(tree):
    tree.hca("mlx5_0", SLOT, roce=True)
    (port,) = rdma_ports(tree.root)
    assert [(gid.type, gid.scope) for gid in port.gids][1::2] == [
        ("RoCE v2", "link-local"),
        ("RoCE v2", "IPv4"),
    ]
    assert (len(port.gids), port.interface, port.mtu) == (4, "eth0", 9000)
    assert interfaces(tree.root)[0].speed_mbps is None


def test_an_empty_or_unreadable_tree_gives_nothing_and_no_error(tree):
    assert NicReader(tree.root).sample() == []
    assert take_inventory(tree.root).xids is None
    (tree.root / "sys/class/infiniband/odd_0/ports/1/rate").mkdir(parents=True)
    (port,) = take_inventory(tree.root).rdma_ports
    assert (port.rate_gbps, port.state, port.pci, port.usable) == (None, None, None, False)
    assert NicReader(tree.root).sample() == [NicSample("odd_0:1", "rdma", {}, {})]


def test_infiniband_counters(tree):
    tree.hca("mlx5_0", SLOT)
    files = {
        "counters/port_xmit_data": 1000,
        "counters/port_rcv_data": 500,
        "counters/port_xmit_wait": 77,
        "counters/symbol_error": "N/A (no PMA)",
        "hw_counters/out_of_sequence": 3,
        "hw_counters/packet_seq_err": 4,
        "hw_counters/local_ack_timeout_err": 5,
    }
    for file, value in files.items():
        tree.port("mlx5_0", file, value)
    samples = by_nic(NicReader(tree.root).sample())
    assert samples["mlx5_0:1"].counters == {
        "sent_bytes": 4000,
        "received_bytes": 2000,
        "retransmits": 5,
        "sequence_errors": 7,
        "pauses": 77,
    }
    assert samples["mlx5_0:1"].raw["packet_seq_err"] == 4
    assert samples["ib0"].kind == "ipoib"


@pytest.mark.parametrize(
    ("driver", "pauses"),
    [
        ({"rx_pause_ctrl_phy": 10, "tx_pause_ctrl_phy": 1, "rx_prio3_pause": 10}, 11),
        ({"rx_prio3_pause": 6, "tx_prio3_pause": 1, "rx_prio3_pause_duration": 999}, 7),
        ({}, None),
    ],
)
def test_roce_pauses_come_from_the_ethernet_driver(tree, driver, pauses):
    tree.hca("mlx5_0", SLOT, roce=True)
    tree.port("mlx5_0", "counters/port_xmit_wait", 0)
    tree.port("mlx5_0", "hw_counters/np_cnp_sent", 2)
    tree.port("mlx5_0", "hw_counters/rp_cnp_handled", 3)
    counters = NicReader(tree.root, {"eth0": driver}.__getitem__).sample()[0].counters
    assert (counters.get("pauses"), counters["congestion_notices"]) == (pauses, 5)


def test_efa_counts_bytes_not_words(tree):
    tree.port("rdmap16s27", "hw_counters/tx_bytes", 1000)
    tree.port("rdmap16s27", "hw_counters/retrans_pkts", 2)
    assert NicReader(tree.root).sample()[0].counters == {"sent_bytes": 1000, "retransmits": 2}


def test_growth_leaves_out_a_counter_that_was_reset(tree):
    tree.interface("eth0", sent=100, received=12345678901)
    tree.write("proc/net/snmp", "Ip: A\nIp: 1\nTcp: MaxConn RetransSegs\nTcp: -1 5")
    reader = NicReader(tree.root)
    before = reader.sample()
    tree.interface("eth0", sent=350, received=1)
    tree.interface("eth1", sent=9)
    tree.write("proc/net/snmp", "Tcp: MaxConn RetransSegs\nTcp: -1 12")
    gained = {nic: one.counters for nic, one in by_nic(growth(before, reader.sample())).items()}
    assert gained == {
        "eth0": {"sent_bytes": 250, "drops": 0, "link_errors": 0},
        "tcp": {"retransmits": 7},
    }


def test_the_real_loopback():
    assert interface_address("lo") == "127.0.0.1"
    assert interface_address("no-such-nic") is None
    assert {"lo", "tcp"} <= set(by_nic(NicReader().sample()))


@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_driver_statistics_of_a_real_veth():
    read = (
        "from stress.machine.ethtool import statistics as s; print(s('a')['peer_ifindex'], s('lo'))"
    )
    script = (
        f'ip link add name a index 8 type veth peer name b index 7 && {sys.executable} -c "{read}"'
    )
    done = subprocess.run(["unshare", "-Urn", "sh", "-c", script], capture_output=True, text=True)
    assert done.stdout == "7 {}\n", done.stderr


def near(tree):
    return nearest_ports([gpu.pci for gpu in tree.gpus], rdma_ports(tree.root), tree.root)


def test_each_gpu_gets_the_port_on_its_switch_even_if_it_is_down(tree):
    assert near(tree.server(down=[2])) == [Affinity(f"mlx5_{n}:1", "PCIe switch") for n in range(4)]


def test_equally_near_ports_are_shared_out_and_slow_ones_passed_over(tree):
    for n in range(2):
        tree.gpu(f"pci000{n}:00/000{n}:00:00.0/000{n}:01:00.0")
    tree.gpu("pci0009:00/0009:00:00.0/0009:01:00.0", numa=1)
    tree.hca("mlx5_0", "pci0002:00/0002:00:00.0/0002:01:00.0", rate="100 Gb/sec (4X EDR)")
    for n in (3, 4):
        tree.hca(f"mlx5_{n}", f"pci000{n}:00/000{n}:00:00.0/000{n}:01:00.0")
    assert near(tree) == [
        Affinity("mlx5_3:1", "NUMA node"),
        Affinity("mlx5_4:1", "NUMA node"),
        Affinity("mlx5_3:1", "CPU interconnect"),
    ]


def test_a_port_that_the_container_cannot_open_is_not_chosen(tree):
    tree.server()
    (tree.root / "dev/infiniband/uverbs0").unlink()
    assert near(tree)[0] == Affinity("mlx5_1:1", "NUMA node")


def test_xids_are_read_only_from_the_kernels_own_records():
    found = parse_kernel_log(KERNEL_LOG, boot_time_s=1000)
    assert [(xid.code, xid.pci, xid.time_s) for xid in found] == [
        (79, "0000:3b:00.0", 1007),
        (43, "0009:01:00.0", 1009),
        (13, "0000:03:00.0", 1009.5),
    ]


def test_the_watcher_reports_each_xid_once_and_folds_a_storm(tree):
    tree.write("dev/kmsg", KERNEL_LOG)
    with contextlib.closing(XidWatcher(tree.root)) as watcher:
        assert "kernel" in watcher.sources
        assert [xid.code for xid in watcher.poll()] == [79, 43, 13]
        assert watcher.poll() == []
        with (tree.root / "dev/kmsg").open("a") as log:
            log.write("4,400,9900000,-;NVRM: Xid (PCI:0000:3b:00): 74, NVLink\n" * 50)
        assert [xid.code for xid in watcher.poll()] == [74]


def test_the_kubernetes_node_is_trusted_only_in_a_pod(monkeypatch):
    monkeypatch.setenv("NODE_NAME", "gpu-17")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert kubernetes_node() is None
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    assert kubernetes_node() == "gpu-17"


def test_nvml_answers_are_decoded_and_a_lost_gpu_spares_the_others(monkeypatch):
    """Canned answers in the bindings' own types: this checks our decoding, not the driver."""

    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    def link_state(_, link):
        if link >= 18:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return int(link != 4)

    def fabric(_, reference):
        info = ctypes.cast(reference, ctypes.POINTER(pynvml.c_nvmlGpuFabricInfo_t)).contents
        info.clusterUuid[15], info.cliqueId, info.state = 1, 7, 3

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "_nvmlGetFunctionPointer": unsupported,
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetUUID": lambda _: b"GPU-abc",
        "nvmlDeviceGetPciInfo": lambda _: types.SimpleNamespace(domain=9, bus=0x3B, device=0),
        "nvmlDeviceGetNvLinkState": link_state,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: 0x41,
        "nvmlDeviceGetRemappedRows": lambda _: (0, 1, 1, 0),
        "nvmlDeviceGetGpuFabricInfo": fabric,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    first, lost = gpus.read_gpus().devices
    assert (first.uuid, first.pci, first.name) == ("GPU-abc", "0009:3b:00.0", None)
    assert (first.nvlinks_up, first.nvlinks_down) == (17, 1)
    assert (first.throttling, first.row_remap) == (("thermal (hardware)",), "pending")
    assert first.nvlink_domain == "00000000-0000-0000-0000-000000000001.7"
    assert "lost" in lost.error

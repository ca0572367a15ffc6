"""A node's /sys, /proc and /dev as plain files, laid out as the kernel's ABI documents say."""

import pytest

from stress.machine.gpus import Gpu, Gpus

NET_DEV_HEADER = """\
Inter-|   Receive                                                |  Transmit
 face |bytes    packets errs drop fifo frame compressed multicast|bytes    packets errs drop \
fifo colls carrier compressed
"""


class Tree:
    def __init__(self, root):
        self.root = root
        self.interfaces = {}
        self.gpus = []

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def pci(self, chain, numa):
        folder = f"sys/devices/{chain}"
        self.write(f"{folder}/numa_node", numa)
        self.link(f"sys/bus/pci/devices/{chain.rpartition('/')[2]}", folder)
        return folder

    def gpu(self, chain, numa=0, **fields):
        self.pci(chain, numa)
        index = len(self.gpus)
        healthy = {"name": "NVIDIA H100", "nvlinks_up": 18, "throttling": (), **fields}
        self.gpus.append(Gpu(index, f"GPU-{index}", pci=chain.rpartition("/")[2], **healthy))

    def read_gpus(self):
        return Gpus(tuple(self.gpus), driver="570.86.15")

    def interface(self, name, sent=0, received=0, kind=1, mtu=9000):
        self.interfaces[name] = f"{name:>6}:{received} 9 1 2 0 0 0 0 {sent} 9 3 4 0 0 0 0"
        self.write("proc/net/dev", NET_DEV_HEADER + "\n".join(self.interfaces.values()))
        for file, value in {"type": kind, "mtu": mtu, "operstate": "up", "speed": -1}.items():
            self.write(f"sys/class/net/{name}/{file}", value)

    def hca(self, name, chain, numa=0, rate="400 Gb/sec (4X NDR)", up=True, roce=False):
        device, number = self.pci(chain, numa), name.rpartition("_")[2]
        folder, interface = f"{device}/infiniband/{name}", f"{'eth' if roce else 'ib'}{number}"
        self.write(f"{folder}/fw_ver", "28.39.1002")
        self.link(f"{folder}/device", device)
        self.link(f"sys/class/infiniband/{name}", folder)
        self.write(f"sys/class/infiniband_verbs/uverbs{number}/ibdev", name)
        self.write(f"dev/infiniband/uverbs{number}", "")
        self.write(f"{device}/net/{interface}/dev_port", 0)
        self.interface(interface, kind=1 if roce else 32, mtu=9000 if roce else 4092)
        self.port(name, "state", "4: ACTIVE" if up else "1: DOWN")
        self.port(name, "phys_state", "5: LinkUp" if up else "2: Polling")
        self.port(name, "rate", rate)
        self.port(name, "counters/VL15_dropped", 0)
        self.port(name, "link_layer", "Ethernet" if roce else "InfiniBand")
        local = "fe80:0000:0000:0000:a288:c2ff:fe5b:03ec"
        mapped = "0000:0000:0000:0000:0000:ffff:c000:0201"
        unused = ("0000" if roce else "fe80") + ":0000" * 7
        for index, gid in enumerate([local, local, mapped, mapped] if roce else [local]):
            self.port(name, f"gids/{index}", gid)
            self.port(name, f"gid_attrs/types/{index}", "RoCE v2" if index % 2 else "IB/RoCE v1")
            if roce:
                self.port(name, f"gid_attrs/ndevs/{index}", interface)
        self.port(name, "gids/10", unused)

    def port(self, device, file, text):
        self.write(f"sys/class/infiniband/{device}/ports/1/{file}", text)

    def server(self, down=(), roce=False):
        """Two sockets, each with two PCIe switches that hold a GPU and its NIC."""
        for n in range(4):
            switch = f"pci0000:{n}0/0000:{n}0:01.0/0000:{n}1:00.0"
            self.gpu(f"{switch}/0000:{n}2:00.0/0000:{n}3:00.0", numa=n // 2)
            nic = f"{switch}/0000:{n}2:01.0/0000:{n}4:00.0"
            self.hca(f"mlx5_{n}", nic, numa=n // 2, up=n not in down, roce=roce)
        params = 'EnableStreamMemOPs: 1\nRegistryDwords: "PeerMappingOverride=1;"'
        self.write("proc/driver/nvidia/params", params)
        self.write("sys/module/nvidia_peermem/version", "570.86.15")
        self.write("proc/self/status", "Name:\tpython\nCapEff:\t0000000000004000")
        return self


@pytest.fixture
def make_tree(tmp_path_factory):
    return lambda: Tree(tmp_path_factory.mktemp("node"))


@pytest.fixture
def tree(make_tree):
    return make_tree()

"""Which RDMA port is nearest to each GPU on the PCI tree. NCCL and NVSHMEM go by that too."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stress.machine.nics import RdmaPort
from stress.machine.sysfs import ROOT, exists, read_int

# What traffic between the two must cross, nearest first.
DISTANCES = ("PCIe switch", "host bridge", "NUMA node", "CPU interconnect")


@dataclass(frozen=True)
class Affinity:
    nic: str
    distance: str


def nearest_ports(
    gpu_addresses: Sequence[str | None], ports: Sequence[RdmaPort], root: Path = ROOT
) -> list[Affinity | None]:
    """One entry per GPU. Equally near ports go by state, then rate, and are then shared out evenly.

    A port that is down still wins if it alone is nearest: it is that GPU's NIC, and it is broken.
    """
    devices = root / "sys/bus/pci/devices"
    placed = [(port, devices / port.pci) for port in ports if port.pci]
    placed = [(port, folder) for port, folder in placed if exists(folder)]
    placed = [(port, folder) for port, folder in placed if port.usable] or placed
    taken: Counter[str] = Counter()
    found: list[Affinity | None] = []
    for address in gpu_addresses:
        if address is None or not placed or not exists(devices / address):
            found.append(None)
            continue
        ranked = [
            (*_distance(devices / address, folder), not port.active, -(port.rate_gbps or 0), port)
            for port, folder in placed
        ]
        distance, *_, port = min(ranked, key=lambda row: (*row[:-1], taken[row[-1].name]))
        taken[port.name] += 1
        found.append(Affinity(port.name, DISTANCES[distance]))
    return found


def _distance(gpu: Path, nic: Path) -> tuple[int, int]:
    """An index into DISTANCES, and minus the number of bridges that the two share."""
    shared = Path(os.path.commonpath([gpu.resolve(), nic.resolve()])).parts
    below_devices = shared[len(shared) - shared[::-1].index("devices") :]
    bridges = [part for part in below_devices if ":" in part]
    if bridges:
        return (0 if len(bridges) > 1 else 1), -len(bridges)
    node = read_int(gpu / "numa_node")
    return (2 if node is not None and node == read_int(nic / "numa_node") else 3), 0

"""An inventory as named facts that should be the same on every node, and who departs from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stress.machine.inventory import Inventory
from stress.machine.nics import RdmaPort

ABSENT = "absent"
# Nodes that differ in these cannot run one job at full speed, or are not running one image.
_VITAL = ("GPUs", "NVLinks up", "active RDMA ports", "RDMA MTU", "library ")


@dataclass(frozen=True)
class Difference:
    fact: str
    usual: str | None
    """The value of more than half of the nodes. With no such value, no node is the odd one."""
    values: dict[str, list[str]]
    """Each other value, and the hosts that have it."""

    @property
    def vital(self) -> bool:
        return self.fact.startswith(_VITAL)


def size(size_bytes: int) -> str:
    units = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))
    scale, unit = next((pair for pair in units if size_bytes >= pair[0]), (1, "B"))
    return f"{size_bytes / scale:.0f} {unit}"


def facts(node: Inventory) -> dict[str, str]:
    """Nothing that is rightly unique to a node, like an address or a UUID, is a fact."""
    needs = node.prerequisites
    memlock = "unlimited" if needs.memlock_bytes is None else size(needs.memlock_bytes)
    return {
        **_gpu_facts(node),
        **_rdma_facts(node),
        "memlock": memlock
        + (", lifted by IPC_LOCK" if needs.ipc_lock and needs.memlock_bytes else ""),
        "/dev/shm": ABSENT if needs.shm_bytes is None else size(needs.shm_bytes),
        "kernel": node.kernel,
        "CPUs": str(node.cpus),
        **{f"library {name}": version for name, version in node.libraries.items()},
    }


def _tally(values: Iterable[object]) -> str:
    counts = Counter("unknown" if value is None else str(value) for value in values)
    return ", ".join(f"{count} x {value}" for value, count in sorted(counts.items())) or "none"


def _distinct(values: Iterable[object]) -> str:
    return ", ".join(sorted({"unknown" if value is None else str(value) for value in values}))


def _yes(value: bool | None) -> str:
    return {True: "yes", False: "no", None: "unknown"}[value]


def _gpu_facts(node: Inventory) -> dict[str, str]:
    gpus, needs = node.gpus.devices, node.prerequisites
    if not gpus:
        return {"GPUs": "none"}
    return {
        "GPUs": _tally(gpu.name for gpu in gpus),
        "GPU driver": node.gpus.driver or "unknown",
        "GPU VBIOS": _distinct(gpu.vbios for gpu in gpus),
        "GPU power limit (W)": _distinct(gpu.power_limit_w for gpu in gpus),
        "GPU PCIe width": _distinct(gpu.pcie_width for gpu in gpus),
        "GPU throttling": _distinct(
            reason
            for gpu in gpus
            for reason in ((None,) if gpu.throttling is None else gpu.throttling or ("none",))
        ),
        "NVLinks up": _tally(gpu.nvlinks_up for gpu in gpus),
        "NVLink fabric": _distinct(gpu.fabric_state or "none" for gpu in gpus),
        "IMEX channels": str(len(needs.imex_channels)),
        "nvidia_peermem": _yes(needs.peer_memory),
        "IBGDA: PeerMappingOverride": _yes(needs.peer_mapping_override),
        "IBGDA: EnableStreamMemOPs": _yes(needs.stream_memory_operations),
        "IBGDA: GDRCopy": _yes(needs.gdrcopy),
    }


def _rdma_facts(node: Inventory) -> dict[str, str]:
    active = [port for port in node.rdma_ports if port.active]
    found = {"active RDMA ports": _tally(_speed(port) for port in active)}
    if active:
        found["RDMA devices"] = " ".join(port.name for port in active)
        found["RDMA MTU"] = _distinct(port.mtu for port in active)
        found["RDMA firmware"] = _distinct(port.firmware for port in active)
        found["RDMA GIDs"] = " | ".join(sorted({_gid_layout(port) for port in active}))
    if any(node.gpu_nics):
        found["GPU to NIC"] = " ".join(near.nic if near else "?" for near in node.gpu_nics)
        found["GPU to NIC, across"] = _tally(near and near.distance for near in node.gpu_nics)
    return found


def _speed(port: RdmaPort) -> str:
    rate = "unknown rate" if port.rate_gbps is None else f"{port.rate_gbps:g} Gb/s"
    return f"{rate} {port.link_layer}"


def _gid_layout(port: RdmaPort) -> str:
    """Which index is which kind of GID, since one NCCL_IB_GID_INDEX must suit every node."""
    kinds = (f"{gid.index}={gid.type or 'IB'} {gid.scope}" for gid in port.gids)
    return ", ".join(kinds) or "none"


def differences(by_host: Mapping[str, Mapping[str, str]]) -> list[Difference]:
    found = []
    for fact in dict.fromkeys(name for known in by_host.values() for name in known):
        hosts: dict[str, list[str]] = defaultdict(list)
        for host, known in by_host.items():
            hosts[known.get(fact, ABSENT)].append(host)
        if len(hosts) > 1:
            usual = next((value for value in hosts if 2 * len(hosts[value]) > len(by_host)), None)
            others = {value: names for value, names in hosts.items() if value != usual}
            found.append(Difference(fact, usual, others))
    return found

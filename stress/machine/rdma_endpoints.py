"""The RDMA ports, GIDs and traffic class that NCCL or NVSHMEM would use on this node."""

import ipaddress
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stress.kinds import Word
from stress.machine.affinity import DISTANCES, nearest_ports
from stress.machine.gpus import read_gpus
from stress.machine.nics import Gid, RdmaPort, rdma_ports
from stress.machine.sysfs import ROOT, read_text


class Library(Word):
    """The value is what its variables begin with."""

    NCCL = "NCCL"
    NVSHMEM = "NVSHMEM"


_OF_BOTH = ("IB_GID_INDEX", "IB_ADDR_FAMILY", "IB_ADDR_RANGE", "IB_ROCE_VERSION_NUM", "IB_SL")
_SETTINGS = {
    Library.NCCL: ("IB_HCA", "IB_TC", "IB_PKEY", *_OF_BOTH),
    Library.NVSHMEM: (
        *("HCA_LIST", "HCA_PE_MAPPING", "ENABLE_NIC_PE_MAPPING", "IB_TRAFFIC_CLASS"),
        *_OF_BOTH,
    ),
}
# The programs that a probe runs, and the package of each.
_PROGRAMS = {
    "ib_read_lat": "perftest",
    "ib_write_bw": "perftest",
    "setpriv": "util-linux",
    "stdbuf": "coreutils",
    "timeout": "coreutils",
}


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A port, as the library would open it."""

    port: str
    active: bool = True
    rate_gbps: float | None = None
    # That of its interface.
    mtu: int | None = None
    # None on InfiniBand, which needs no GID inside a subnet.
    gid_index: int | None = None
    # None if there is no GID at that index.
    gid: Gid | None = None
    # A routable GID to try if the chosen one gets no answer.
    other_gid: Gid | None = None
    traffic_class: int | None = None
    service_level: int | None = None
    pkey_index: int | None = None


@dataclass(frozen=True, kw_only=True)
class Rails:
    """One node's ports in use. With GPUs there is one for each, so a port may be there twice."""

    endpoints: tuple[Endpoint, ...] = ()
    # The user's variables that were followed.
    settings: dict[str, str] = field(default_factory=dict)
    # Why this node cannot be probed.
    gap: str | None = None
    has_ports: bool = True


def find_rails(
    library: Library | None,
    overrides: Mapping[str, str],
    gpu_uuids: Collection[str] = (),
    root: Path = ROOT,
) -> Rails:
    """With no `library`, NCCL's settings are followed, or NVSHMEM's if there are only those.

    `overrides` are a scenario's variables. With no `gpu_uuids`, every GPU counts.
    """
    ports = rdma_ports(root)
    if not ports:
        return Rails(gap="there is no RDMA port", has_ports=False)
    library, chosen = _settings(library, {**os.environ, **overrides}, root)
    settings = {f"{library}_{name}": value for name, value in chosen.items()}
    try:
        in_use = _in_use(_allowed(ports, chosen), chosen, gpu_uuids, root)
        endpoints = tuple(_endpoint(port, chosen) for port in in_use)
    except ValueError as error:
        return Rails(settings=settings, gap=f"a setting of {library} cannot be read: {error}")
    gap = next(
        (
            f"{program} is not installed (it is in the package {package})"
            for program, package in _PROGRAMS.items()
            if not shutil.which(program)
        ),
        None,
    )
    if not endpoints:
        allowed = f" and allowed by {library}'s settings" if settings else ""
        gap = f"no RDMA port is up, in /dev/infiniband{allowed}"
    return Rails(endpoints=endpoints, settings=settings, gap=gap)


def _settings(
    library: Library | None, env: Mapping[str, str], root: Path
) -> tuple[Library, dict[str, str]]:
    """The library, and its settings without their prefix. NCCL also has two files of defaults."""
    own_file = env.get("NCCL_CONF_FILE") or Path("~/.nccl.conf").expanduser()
    lines = [
        line.partition("=")
        for file in (root / "etc/nccl.conf", Path(own_file))
        for line in (read_text(file) or "").splitlines()
    ]
    env = {**{name: value for name, _, value in lines if name.startswith("NCCL_")}, **env}
    found = {
        one: {name: value for name in names if (value := env.get(f"{one}_{name}"))}
        for one, names in _SETTINGS.items()
    }
    library = library or next((one for one in found if found[one]), Library.NCCL)
    return library, found[library]


def _allowed(ports: Sequence[RdmaPort], chosen: Mapping[str, str]) -> list[RdmaPort]:
    """As in `mlx5_0:1,mlx5_1`. `^` negates. NCCL matches prefixes unless after `=`."""
    ports = [p for p in ports if p.usable and p.link_layer in ("InfiniBand", "Ethernet")]
    setting = chosen.get("IB_HCA") or chosen.get("HCA_LIST") or chosen.get("HCA_PE_MAPPING") or ""
    exact = "IB_HCA" not in chosen or setting.lstrip("^").startswith("=")
    entries = [f"{entry}:".split(":")[:2] for entry in setting.lstrip("^=").split(",") if entry]

    def is_listed(port: RdmaPort) -> bool:
        device, _, number = port.name.rpartition(":")
        return not entries or any(
            (device == name if exact else device.startswith(name)) and wanted in ("", number)
            for name, wanted in entries
        )

    return [port for port in ports if is_listed(port) != setting.startswith("^")]


def _in_use(
    allowed: Sequence[RdmaPort], chosen: Mapping[str, str], gpu_uuids: Collection[str], root: Path
) -> list[RdmaPort]:
    """Each GPU's nearest port, which leaves out those for storage. With no GPU, all that are up."""
    active = [port for port in allowed if port.active]
    if chosen.get("ENABLE_NIC_PE_MAPPING", "0")[0] not in "0fFnN":
        return active
    gpus = read_gpus().devices
    addresses, by_name = [gpu.pci for gpu in gpus], {port.name: port for port in allowed}
    of_all, of_active = (nearest_ports(addresses, ports, root) for ports in (allowed, active))
    # A port on the GPU's own switch is there for it. A farther one may just be uncabled.
    nearest = [
        own if own and own.distance == DISTANCES[0] else other
        for gpu, own, other in zip(gpus, of_all, of_active, strict=True)
        if not gpu_uuids or gpu.uuid in gpu_uuids
    ]
    return [by_name[near.nic] for near in nearest if near] or active


def _endpoint(port: RdmaPort, chosen: Mapping[str, str]) -> Endpoint:
    index = _gid_index(port, chosen) if port.link_layer == "Ethernet" else None
    others = (gid for gid in port.gids if gid.routable and gid.index != index)
    return Endpoint(
        port=port.name,
        active=port.active,
        rate_gbps=port.rate_gbps,
        mtu=port.mtu,
        gid_index=index,
        gid=next((gid for gid in port.gids if gid.index == index), None),
        other_gid=min(others, key=lambda gid: gid.scope != "IPv4", default=None),
        traffic_class=_number(chosen.get("IB_TC") or chosen.get("IB_TRAFFIC_CLASS")),
        service_level=_number(chosen.get("IB_SL")),
        pkey_index=_number(chosen.get("IB_PKEY")),
    )


def _gid_index(port: RdmaPort, chosen: Mapping[str, str]) -> int:
    """Both libraries take the first GID of the wanted family, range and version, or else GID 0."""
    if (index := _number(chosen.get("IB_GID_INDEX"))) is not None:
        return index
    scope = "IPv6" if chosen.get("IB_ADDR_FAMILY") == "AF_INET6" else "IPv4"
    version = f"v{chosen.get('IB_ROCE_VERSION_NUM', 2)}"
    network = ipaddress.ip_network(chosen.get("IB_ADDR_RANGE", "::/0"), strict=False)
    fitting = [
        gid
        for gid in port.gids
        if gid.scope == scope and (not network.prefixlen or gid.ip in network)
    ]
    best = min(fitting, key=lambda gid: not (gid.type or "").endswith(version), default=None)
    return best.index if best else 0


def _number(text: str | None) -> int | None:
    """A negative one means the default."""
    number = int(text, 16 if text.lower().startswith("0x") else 10) if text else -1
    return number if number >= 0 else None

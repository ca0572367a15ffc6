"""A node's RDMA ports and network interfaces."""

import fcntl
import ipaddress
import re
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

from stress.machine.sysfs import ROOT, children, exists, natural, read_int, read_text

COUNTER_FOLDERS = ("counters", "hw_counters")
_SIOCGIFADDR = 0x8915
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@dataclass(frozen=True)
class Gid:
    index: int
    address: str
    type: str | None
    interface: str | None

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        address = ipaddress.IPv6Address(self.address)
        return address.ipv4_mapped or address

    @property
    def scope(self) -> str:
        """What must agree between nodes for one GID index to work on all of them."""
        if self.ip.version == 4:
            return "IPv4"
        return "link-local" if self.ip.is_link_local else "IPv6"

    @property
    def routable(self) -> bool:
        return self.type == "RoCE v2" and self.scope != "link-local"


@dataclass(frozen=True)
class RdmaPort:
    name: str
    """Device and port as NCCL and NVSHMEM spell them: `mlx5_0:1`."""
    state: str | None
    physical_state: str | None
    link_layer: str | None
    rate_gbps: float | None
    firmware: str | None
    pci: str | None
    interface: str | None
    mtu: int | None
    """The MTU of `interface`. The port's own is not in sysfs; on RoCE it follows from this one."""
    gids: tuple[Gid, ...]
    usable: bool
    """Whether the port's device file is here. A container often sees ports that it cannot open."""
    has_counters: bool
    """Linux shows a port's counters only in its device's own network namespace."""

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


@dataclass(frozen=True)
class Interface:
    name: str
    address: str | None
    state: str | None
    mtu: int | None
    speed_mbps: int | None


def port_folder(name: str, root: Path = ROOT) -> Path:
    device, _, number = name.rpartition(":")
    return root / "sys/class/infiniband" / device / "ports" / number


def port_folders(root: Path = ROOT) -> dict[str, Path]:
    return {
        f"{device.name}:{port.name}": port
        for device in children(root / "sys/class/infiniband")
        for port in children(device / "ports")
    }


def rdma_ports(root: Path = ROOT) -> list[RdmaPort]:
    usable = {
        read_text(verbs / "ibdev")
        for verbs in children(root / "sys/class/infiniband_verbs")
        if exists(root / "dev/infiniband" / verbs.name)
    }
    return [_port(name, folder, usable, root) for name, folder in port_folders(root).items()]


def _port(name: str, folder: Path, usable: set[str | None], root: Path) -> RdmaPort:
    device = folder.parent.parent
    gids = _gids(folder)
    interface = next((gid.interface for gid in gids if gid.interface), None) or _interface(folder)
    rate = re.match(r"\d+(\.\d+)?", read_text(folder / "rate") or "")
    pci = _PCI_ADDRESS.findall(str((device / "device").resolve()))
    return RdmaPort(
        name=name,
        state=_label(folder / "state"),
        physical_state=_label(folder / "phys_state"),
        link_layer=read_text(folder / "link_layer"),
        rate_gbps=float(rate[0]) if rate else None,
        firmware=read_text(device / "fw_ver") or None,
        pci=pci[-1] if pci else None,
        interface=interface,
        mtu=read_int(root / "sys/class/net" / interface / "mtu") if interface else None,
        gids=gids,
        usable=device.name in usable,
        has_counters=any(children(folder / place) for place in COUNTER_FOLDERS),
    )


def _label(path: Path) -> str | None:
    """`ACTIVE` from `4: ACTIVE`."""
    return (read_text(path) or "").rpartition(": ")[2] or None


def _gids(port: Path) -> tuple[Gid, ...]:
    gids = []
    for entry in children(port / "gids"):
        text = read_text(entry) or ""
        # Hundreds are unused: all zeros, or on InfiniBand the subnet prefix and then zeros.
        if text.endswith(":0000" * 4):
            continue
        try:
            address = ipaddress.IPv6Address(text)
        except ValueError:
            continue
        kind = read_text(port / "gid_attrs/types" / entry.name)
        interface = read_text(port / "gid_attrs/ndevs" / entry.name)
        gids.append(Gid(int(entry.name), address.exploded, kind, interface))
    return tuple(gids)


def _interface(port: Path) -> str | None:
    """The interface of the same PCI function. `dev_port` counts from 0 and RDMA ports from 1."""
    for interface in children(port.parent.parent / "device/net"):
        if str((read_int(interface / "dev_port") or 0) + 1) == port.name:
            return interface.name
    return None


def interface_statistics(root: Path = ROOT) -> dict[str, list[int]]:
    """The sixteen columns of /proc/net/dev, which unlike /sys follows the network namespace."""
    rows = {}
    for line in (read_text(root / "proc/net/dev") or "").splitlines():
        name, _, numbers = line.rpartition(":")
        columns = numbers.split()
        if len(columns) == 16 and all(column.isdecimal() for column in columns):
            rows[name.strip()] = [int(column) for column in columns]
    return {name: rows[name] for name in sorted(rows, key=natural)}


def interfaces(root: Path = ROOT) -> list[Interface]:
    found = []
    for name in interface_statistics(root):
        folder = root / "sys/class/net" / name
        speed_mbps = read_int(folder / "speed")
        found.append(
            Interface(
                name=name,
                address=interface_address(name) if root == ROOT else None,
                state=read_text(folder / "operstate"),
                mtu=read_int(folder / "mtu"),
                speed_mbps=speed_mbps if speed_mbps and speed_mbps > 0 else None,
            )
        )
    return found


def interface_address(name: str) -> str | None:
    """The interface's IPv4 address, or None if it has none or does not exist."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", name.encode()))
    except OSError:
        return None
    return socket.inet_ntoa(reply[20:24])

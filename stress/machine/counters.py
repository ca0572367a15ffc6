"""Each NIC's traffic and trouble counters, under one set of names for all drivers."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from stress.machine import ethtool
from stress.machine.nics import (
    COUNTER_FOLDERS,
    interface_statistics,
    port_folder,
    port_folders,
    rdma_ports,
)
from stress.machine.sysfs import ROOT, read_int, read_text

# Our name, and the files under a port's `counters` or `hw_counters` that are summed into it.
_RDMA_TROUBLE = {
    "retransmits": (
        "local_ack_timeout_err",
        "roce_adp_retrans",
        "rnr_nak_retry_err",
        "retrans_pkts",
        "completer_retry_err",
    ),
    "sequence_errors": (
        "out_of_sequence",
        "packet_seq_err",
        "implied_nak_seq_err",
        "duplicate_request",
        "out_of_seq_request",
        "rcvd_seq_err",
    ),
    "congestion_notices": ("np_cnp_sent", "rp_cnp_handled"),
    "pauses": ("port_xmit_wait",),
    "drops": ("port_xmit_discards", "out_of_buffer", "rx_drops"),
    "link_errors": ("symbol_error", "port_rcv_errors", "link_error_recovery", "link_downed"),
}
# The standard file, which counts words of four bytes, and EFA's, which counts bytes.
_RDMA_BYTES = {
    "sent_bytes": ("port_xmit_data", "tx_bytes"),
    "received_bytes": ("port_rcv_data", "rx_bytes"),
}
# A receiver saw a gap in this port's packets: mlx5's names, and then soft-RoCE's. Timeouts are left
# out, since a link that is only slow has those too.
_GAPS_REPORTED = ("packet_seq_err", "implied_nak_seq_err", "rcvd_seq_err")
TROUBLE = tuple(_RDMA_TROUBLE)
COUNTERS = (*_RDMA_BYTES, *TROUBLE)
_FILES = [name for names in (*_RDMA_BYTES.values(), *_RDMA_TROUBLE.values()) for name in names]
_ALL_PAUSES = re.compile(r"[rt]x_pause_ctrl_phy")
_PRIORITY_PAUSES = re.compile(r"[rt]x_(prio\d_pause|global_pause|pfc_frames|pause_frames)")
_ARPHRD_INFINIBAND = 32


@dataclass(frozen=True)
class NicSample:
    """Totals since the driver loaded. A counter that cannot be read is absent, never zero."""

    nic: str
    kind: str
    """`rdma` for a port; `socket` or `ipoib` for an interface; `tcp` for the node's TCP stack;
    `nvlink` for a GPU."""
    counters: dict[str, int]
    raw: dict[str, int]
    """The driver's own counters behind `counters`."""


class NicReader:
    """Finds the NICs once, and then samples them. A sample can take tens of milliseconds."""

    def __init__(
        self,
        root: Path = ROOT,
        driver_statistics: Callable[[str], Mapping[str, int]] = ethtool.statistics,
    ) -> None:
        self._root = root
        self._driver_statistics = driver_statistics
        self._folders = port_folders(root)
        self._ethernet = {
            port.name: port.interface
            for port in rdma_ports(root)
            if port.interface and port.link_layer == "Ethernet"
        }

    def sample(self) -> list[NicSample]:
        ports = [self._port(name, folder) for name, folder in self._folders.items()]
        rows = interface_statistics(self._root).items()
        return [*ports, *(self._interface(*row) for row in rows), *self._tcp()]

    def _port(self, name: str, folder: Path) -> NicSample:
        raw = _read_counters(folder, _FILES)
        counters = _bytes(raw)
        for ours, theirs in _RDMA_TROUBLE.items():
            if values := [raw[file] for file in theirs if file in raw]:
                counters[ours] = sum(values)
        if name in self._ethernet:
            # Ethernet has no credits to wait for: its back pressure is pause frames.
            counters.pop("pauses", None)
            if pauses := _pauses(self._driver_statistics(self._ethernet[name])):
                counters["pauses"] = sum(pauses.values())
                raw |= pauses
        return NicSample(name, "rdma", counters, raw)

    def _interface(self, name: str, columns: list[int]) -> NicSample:
        ipoib = read_int(self._root / "sys/class/net" / name / "type") == _ARPHRD_INFINIBAND
        counters = {
            "sent_bytes": columns[8],
            "received_bytes": columns[0],
            "drops": columns[3] + columns[11],
            "link_errors": columns[2] + columns[10],
        }
        return NicSample(name, "ipoib" if ipoib else "socket", counters, {})

    def _tcp(self) -> list[NicSample]:
        """The kernel counts TCP's retransmits by network namespace, not by interface."""
        lines = (read_text(self._root / "proc/net/snmp") or "").splitlines()
        rows = [line.split() for line in lines if line.startswith("Tcp:")]
        segments = dict(zip(*rows, strict=False)).get("RetransSegs", "") if len(rows) == 2 else ""
        if not segments.isdecimal():
            return []
        return [NicSample("tcp", "tcp", {"retransmits": int(segments)}, {})]


def requests_resent(port: str, root: Path = ROOT) -> int | None:
    """How often a peer has asked the port to resend lost packets. None if that is not counted."""
    raw = _read_counters(port_folder(port, root), _GAPS_REPORTED)
    return sum(raw.values()) if raw else None


def sent_bytes(port: str, root: Path = ROOT) -> int:
    """0 if the port does not count them."""
    raw = _read_counters(port_folder(port, root), _RDMA_BYTES["sent_bytes"])
    return _bytes(raw).get("sent_bytes", 0)


def _read_counters(port: Path, files: Iterable[str]) -> dict[str, int]:
    raw = {}
    for file in files:
        for place in COUNTER_FOLDERS:
            if (value := read_int(port / place / file)) is not None:
                raw[file] = value
                break
    return raw


def _bytes(raw: Mapping[str, int]) -> dict[str, int]:
    return {
        ours: raw[words] * 4 if words in raw else raw[octets]
        for ours, (words, octets) in _RDMA_BYTES.items()
        if words in raw or octets in raw
    }


def _pauses(statistics: Mapping[str, int]) -> dict[str, int]:
    """The port's total if the driver keeps one, since that includes those of each priority."""
    for pattern in (_ALL_PAUSES, _PRIORITY_PAUSES):
        if found := {name: n for name, n in statistics.items() if pattern.fullmatch(name)}:
            return found
    return {}


def growth(before: Iterable[NicSample], after: Iterable[NicSample]) -> list[NicSample]:
    """What each counter gained. One that was reset or wrapped in between is left out."""
    earlier = {(sample.kind, sample.nic): sample for sample in before}
    return [
        NicSample(
            sample.nic,
            sample.kind,
            _gained(start.counters, sample.counters),
            _gained(start.raw, sample.raw),
        )
        for sample in after
        if (start := earlier.get((sample.kind, sample.nic))) is not None
    ]


def _gained(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    return {
        name: value - before[name]
        for name, value in after.items()
        if name in before and value >= before[name]
    }

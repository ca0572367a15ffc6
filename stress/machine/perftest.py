"""Probes over real verbs, made with perftest's `ib_read_lat` and `ib_write_bw`.

A probe is a server on one node and a client on another, which meet over TCP. Both are started and
reaped within one call of `run_probes`, so a node keeps nothing between calls. (rdma-core's
`ibv_rc_pingpong` would not do: it cannot cross a router, or set the traffic class.)
"""

import contextlib
import math
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from stress.kinds import Word
from stress.machine.counters import requests_resent, sent_bytes
from stress.machine.rdma_endpoints import Endpoint

# No process of a probe lives longer. A NIC takes up to 4 s to give up on a silent peer.
LIMIT_S = 8
_QUIET_S = 0.25
LONGEST_CALL_S = _QUIET_S + 1.25 * LIMIT_S
MESSAGE_BYTES = 64 * 1024
# A transfer is what the link could carry in this time.
TRANSFER_S = 0.01
_READS = 20
# 4 us * 2^16. With perftest's default of 14, a slow link would carry most packets twice.
_BULK_QP_TIMEOUT = 16
# A port that other programs load to this share of its rate cannot show what the link can do.
_BUSY_SHARE = 0.25

# The first form is perftest's until 2023. 12 is IBV_WC_RETRY_EXC_ERR.
_RETRIES_EXCEEDED = re.compile(r"Failed status( 12|-.* \(12\)):")
_NOT_RESOLVED = re.compile(r"Failed to modify QP \d+ to RTR")
_NO_SERVER = "Couldn't connect to"
# It is printed when both ends are ready, just before the first request.
_HEADING = "#bytes"
_FIGURES = re.compile(r"^ *\d+ +\d+(?:\s+-?(?:[\d.]+|inf|nan)){3,}", re.MULTILINE)


class Check(Word):
    # Small reads, which give the round trip's time.
    REACH = "reach"
    # The same from another GID.
    OTHER_GID = "other_gid"
    # Large writes, which give the bandwidth.
    TRANSFER = "transfer"
    # The same in small packets.
    SMALL_MTU = "small_mtu"

    @property
    def is_bulk(self) -> bool:
        return self in (Check.TRANSFER, Check.SMALL_MTU)


@dataclass(frozen=True, kw_only=True)
class Order:
    """One end of a probe."""

    check: Check
    local: Endpoint
    remote: Endpoint
    tcp_port: int
    # The address of the other end's node, or None if this end is the server.
    server: str | None = None


@dataclass(frozen=True, kw_only=True)
class RdmaProbe:
    check: Check
    # None: the probe did not get as far as the fabric, and says nothing of it.
    answered: bool | None
    # Why there is no answer, or no result.
    error: str | None = None
    round_trip_s: float | None = None
    # If the transfer was not `finished`, the true rate is lower than this.
    bytes_per_s: float | None = None
    finished: bool = False
    # How often the sending port was asked to resend. None if that may be others' traffic.
    resent: int | None = None
    # Whether other programs were loading the sending port.
    busy: bool = False


@dataclass(frozen=True)
class Output:
    text: str
    # If the time limit ended it: for how long its requests had been under way.
    cut_off_after_s: float | None = None


def line_rate_gbps(one: Endpoint, other: Endpoint) -> float:
    return min(one.rate_gbps or 1.0, other.rate_gbps or 1.0)


def small_mtu(one: Endpoint, other: Endpoint) -> int:
    """1024 fits a frame of 1500 bytes, and is already in use where that is the interface's MTU."""
    is_roce = one.gid_index is not None
    return 256 if is_roce and min(one.mtu or 0, other.mtu or 0) < 2200 else 1024


def free_tcp_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("", 0))
        return [one.getsockname()[1] for one in sockets]


def run_probes(orders: Sequence[Order]) -> list[RdmaProbe]:
    """Runs them all at once, within `LONGEST_CALL_S`. Returns what the clients found, in order."""
    with ThreadPoolExecutor(max(1, len(orders))) as pool:
        return [probe for probe in pool.map(_take_part, orders) if probe is not None]


def _take_part(order: Order) -> RdmaProbe | None:
    if order.server is None:
        _run(command(order), LIMIT_S)
        return None
    # The pause lets the server start, and shows what other programs are doing to the counters.
    port = order.local.port
    resent_before, sent_before = requests_resent(port), sent_bytes(port)
    time.sleep(_QUIET_S)
    resent, load_gbps = requests_resent(port), (sent_bytes(port) - sent_before) * 8e-9 / _QUIET_S
    give_up_s = time.monotonic() + LIMIT_S / 4
    output = _run(command(order), LIMIT_S)
    while _NO_SERVER in output.text and time.monotonic() + _QUIET_S < give_up_s:
        time.sleep(_QUIET_S)
        output = _run(command(order), LIMIT_S)
    probe, resent_after = read_output(order, output), requests_resent(port)
    if not order.check.is_bulk:
        return probe
    if resent is not None and resent_after is not None and resent == resent_before:
        probe = replace(probe, resent=resent_after - resent)
    return replace(probe, busy=load_gbps > _BUSY_SHARE * line_rate_gbps(order.local, order.remote))


def command(order: Order) -> list[str]:
    local, check = order.local, order.check
    device, _, number = local.port.rpartition(":")
    other_gid = local.other_gid if check is Check.OTHER_GID else None
    options = {
        "ib-dev": device,
        "ib-port": number,
        "port": order.tcp_port,
        "size": MESSAGE_BYTES if check.is_bulk else 8,
        "iters": _messages(order) if check.is_bulk else _READS,
        "mtu": small_mtu(local, order.remote) if check is Check.SMALL_MTU else None,
        "qp-timeout": _BULK_QP_TIMEOUT if check.is_bulk else None,
        "gid-index": other_gid.index if other_gid else local.gid_index,
        "tclass": local.traffic_class,
        "sl": local.service_level,
        "pkey_index": local.pkey_index,
    }
    return [
        *(("ib_write_bw", "--noPeak") if check.is_bulk else ("ib_read_lat",)),
        "--CPU-freq",
        *(f"--{name}={value}" for name, value in options.items() if value is not None),
        *filter(None, [order.server]),
    ]


def _messages(order: Order) -> int:
    bytes_per_s = line_rate_gbps(order.local, order.remote) * 1e9 / 8
    return max(16, round(bytes_per_s * TRANSFER_S / MESSAGE_BYTES))


def _run(arguments: Sequence[str], limit_s: float) -> Output:
    """`timeout` ends it even if this process is frozen, and is told to if this process dies."""
    guarded = ["setpriv", "--pdeathsig=TERM", "timeout", "--signal=KILL", str(limit_s)]
    lines, began_s = [], math.inf
    try:
        with subprocess.Popen(
            [*guarded, "stdbuf", "--output=L", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "LC_ALL": "C"},
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if _HEADING in line:
                    began_s = time.monotonic()
    except OSError as error:
        return Output(str(error))
    was_cut_off = process.returncode == -signal.SIGKILL
    return Output("".join(lines), max(0.0, time.monotonic() - began_s) if was_cut_off else None)


def read_output(order: Order, output: Output) -> RdmaProbe:
    check, waited_s = order.check, output.cut_off_after_s
    if row := _FIGURES.search(output.text):
        # perftest prints 0 or `inf` if it could not time the CPU's clock.
        figures = [n if 0 < n < math.inf else None for n in map(float, row[0].split())]
        return RdmaProbe(
            check=check,
            answered=True,
            finished=True,
            bytes_per_s=figures[3] and figures[3] * 2**20 if check.is_bulk else None,
            round_trip_s=None if check.is_bulk else figures[4] and figures[4] / 1e6,
        )
    if _RETRIES_EXCEEDED.search(output.text):
        return RdmaProbe(check=check, answered=False, error="transport retry counter exceeded")
    if _NOT_RESOLVED.search(output.text) and order.local.gid_index is not None:
        return RdmaProbe(check=check, answered=False, error="no route, or no reply to ARP")
    if waited_s is None:
        return RdmaProbe(check=check, answered=None, error=_complaint(output.text))
    if waited_s < LIMIT_S / 2:
        return RdmaProbe(check=check, answered=None, error="perftest did not connect in time")
    if not check.is_bulk:
        return RdmaProbe(check=check, answered=False, error=f"nothing in {waited_s:.0f} s")
    at_most = _messages(order) * MESSAGE_BYTES / waited_s
    return RdmaProbe(check=check, answered=True, bytes_per_s=at_most)


def _complaint(text: str) -> str:
    """Its last lines, since the very last often only says which step failed."""
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip(" -")]
    return f"perftest said: {'; '.join(lines[-3:])[-240:] or 'nothing'}"

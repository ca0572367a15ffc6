"""Network faults, as rules on the data bridge.

The nodes carry no trace of a fault: as on a real fabric, packets leave and do not arrive.
"""

import contextlib
import itertools
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator

from stress.faults.actions.lab import LabRequest
from stress.lab.tools import call
from stress.lab.wiring import DATA_MTU, data_port

LOSS_SCALE = 1_000_000
# Deep enough that a throttled link delays packets and does not lose them.
QUEUE_PACKETS = 4096

_numbers = itertools.count()
_shaper_lock = threading.Lock()
_shaper_users: Counter[str] = Counter()


def _number() -> int:
    """A name for a table or a traffic class, of which the latter has 16 bits."""
    return next(_numbers) % 0xFFFE + 1


def impair(
    request: LabRequest, applied: Callable[[Callable[[], int]], None], hold: Callable[[float], bool]
) -> int:
    """Apply a fault until its lease ends, and return the number of packets that it acted on.

    `applied` is given a way to count them meanwhile.
    `hold(seconds)` waits that long, and says whether the lease is still good.
    """
    table = f"bridge fault{_number()}"
    with contextlib.ExitStack() as undo:
        rules = []
        for source, target in request.paths:
            # ARP is spared, so that a sender meets silence rather than "no route to host".
            match = f'iifname "{data_port(source)}" oifname "{data_port(target)}" ether type ip'
            if request.kind == "throttle":
                lane = undo.enter_context(_slow_lane(data_port(target), request.rate_bytes_per_s))
                rules.append(f"{match} counter name hits meta priority set {lane}")
                continue
            if request.fraction < 1:
                match += f" numgen random mod {LOSS_SCALE} < {round(request.fraction * LOSS_SCALE)}"
            rules.append(f"{match} counter name hits drop")
        down = "".join(f"add rule {table} paths {rule}\n" for rule in rules)
        _nft(
            f"add table {table}\nadd counter {table} hits\n"
            f"add chain {table} paths {{ type filter hook forward priority 0; }}\n{down}"
        )
        undo.callback(_nft, f"delete table {table}")
        applied(lambda: _hits(table))
        if request.kind != "flap":
            hold(float("inf"))
        while request.kind == "flap" and hold(request.down_s):
            _nft(f"flush chain {table} paths")
            if not hold(request.up_s):
                break
            _nft(down)
        return _hits(table)


def _hits(table: str) -> int:
    listing = json.loads(call("nft", "--json", "list", "counter", *table.split(), "hits"))
    return int(listing["nftables"][-1]["counter"]["packets"])


def _nft(script: str) -> None:
    call("nft", "--file", "-", script=script)


@contextlib.contextmanager
def _slow_lane(port: str, rate_bytes_per_s: float) -> Iterator[str]:
    """A traffic class on a switch port. Only the packets that a rule sends there are slowed."""
    lane = f"1:{_number():x}"
    rate = f"rate {max(8, round(rate_bytes_per_s * 8))}bit"
    # A millisecond of traffic, or timer granularity would hold a fast lane below its rate.
    burst = max(2 * DATA_MTU, round(rate_bytes_per_s / 1000))
    with _shaper(port):
        shape = f"{rate} burst {burst} cburst {burst} quantum {2 * DATA_MTU}"
        _tc(f"class add dev {port} parent 1: classid {lane} htb {shape}")
        try:
            _tc(f"qdisc add dev {port} parent {lane} pfifo limit {QUEUE_PACKETS}")
            yield lane
        finally:
            _tc(f"class del dev {port} classid {lane}")


@contextlib.contextmanager
def _shaper(port: str) -> Iterator[None]:
    """The queue discipline that all throttles of one port share."""
    with _shaper_lock:
        if not _shaper_users[port]:
            _tc(f"qdisc add dev {port} root handle 1: htb")
        _shaper_users[port] += 1
    try:
        yield
    finally:
        with _shaper_lock:
            _shaper_users[port] -= 1
            if not _shaper_users[port]:
                _tc(f"qdisc del dev {port} root")


def _tc(line: str) -> None:
    call("tc", *line.split())

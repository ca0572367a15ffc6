"""Short TCP probes between nodes, and what the kernel knows of the ranks' own connections.

Reachability and retransmissions are the kernel's doing, so a busy or stopped process on either
side cannot fake them. These say nothing of NVLink or RDMA.
"""

import contextlib
import errno
import ipaddress
import socket
import struct
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# Linux sends a lost SYN again after one second, so this allows for two tries.
BUDGET_S = 1.25
# A handshake that stood in a slow link's queue must leave enough time to measure that link.
MIN_TRANSFER_S = 0.6 * BUDGET_S
BURST_BYTES = 256 * 1024
BURSTS = 8
# Few enough that the probes do not congest what they measure.
PARALLEL_TRANSFERS = 4
MAX_CONNECTIONS = 1024
_NO_PATH = {errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL}
# From struct tcp_info: unacked, total_retrans, bytes_acked, data_segs_out.
_TCP_INFO = struct.Struct("=24xI72xI16xQ28xI")
_ESTABLISHED = "01"

Address = tuple[str, int]
# By local and remote address: the most timeouts in a row that a connection between them is in.
Connections = dict[tuple[str, str], int]


@dataclass(frozen=True)
class Probe:
    # None: the probe says nothing, for example because no responder was listening.
    reachable: bool | None
    # Of the fastest burst, since a busy CPU can only make a link look slower.
    bytes_per_s: float | None = None
    segments: int = 0
    retransmitted: int = 0


class Responder:
    """Answers the probes of other nodes, until it is closed. It reads bytes and keeps none."""

    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), family=_family(host), backlog=1024)
        self.address: Address = self._listener.getsockname()[:2]
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        # Only `shutdown` wakes a thread that is in `accept`.
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._room.acquire():
                connection = self._listener.accept()[0]
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(2 * BUDGET_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            scratch = bytearray(BURST_BYTES)
            left = BURST_BYTES * BURSTS
            while left and (
                got := connection.recv_into(scratch, left % BURST_BYTES or BURST_BYTES)
            ):
                left -= got
                if left % BURST_BYTES == 0:
                    connection.send(b".")
        self._room.release()


def probe_all(paths: Sequence[tuple[str, Address]]) -> list[Probe]:
    """Probe from each local address to its peer's responder, in `BUDGET_S + MIN_TRANSFER_S`."""
    turns = threading.Semaphore(PARALLEL_TRANSFERS)
    with ThreadPoolExecutor(max(1, len(paths))) as pool:
        return list(pool.map(lambda path: _probe(path[0], path[1], turns), paths))


def _probe(host: str, peer: Address, turns: threading.Semaphore) -> Probe:
    with socket.socket(_family(host)) as connection:
        # Closing must discard what is unsent, or a slow link would go on carrying it.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(BUDGET_S)
        end_s = time.monotonic() + BUDGET_S
        try:
            connection.bind((host, 0))
            connection.connect(peer)
        except OSError as error:
            no_path = isinstance(error, TimeoutError) or error.errno in _NO_PATH
            return Probe(reachable=False if no_path else None)
        end_s = max(end_s, time.monotonic() + MIN_TRANSFER_S)
        if not turns.acquire(timeout=max(0.0, end_s - time.monotonic())):
            return Probe(reachable=True)
        try:
            return transfer(connection, end_s)
        finally:
            turns.release()


def transfer(connection: socket.socket, end_s: float) -> Probe:
    times_s = []
    first_s = time.monotonic()
    with contextlib.suppress(OSError):
        for _ in range(BURSTS):
            started_s = time.monotonic()
            connection.settimeout(max(0.001, end_s - started_s))
            connection.sendall(bytes(BURST_BYTES))
            connection.settimeout(max(0.001, end_s - time.monotonic()))
            if not connection.recv(1):
                break
            times_s.append(time.monotonic() - started_s)
    raw = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    in_flight, retransmitted, acked_bytes, segments = _TCP_INFO.unpack(
        raw.ljust(_TCP_INFO.size, b"\0")
    )
    took_s = time.monotonic() - first_s
    rate = BURST_BYTES / min(times_s) if times_s else None
    # Not one burst got through. A peer that does not read would still have acknowledged it all.
    if rate is None and in_flight and took_s > BUDGET_S / 2:
        rate = acked_bytes / took_s
    return Probe(True, rate, segments, retransmitted)


def connections_of(pids: Iterable[int], proc: Path = Path("/proc")) -> Connections:
    """A peer that is stopped or does not read still acknowledges: only a path causes timeouts."""
    sockets = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in (proc / str(pid) / "fd").iterdir():
                with contextlib.suppress(OSError):
                    sockets.add(str(descriptor.readlink()))
    worst: Connections = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for line in (proc / "net" / table).read_text().splitlines()[1:]:
                _, local, remote, state, _, _, timeouts, _, _, inode, *_ = line.split()
                if state == _ESTABLISHED and f"socket:[{inode}]" in sockets:
                    ends = _kernel_address(local), _kernel_address(remote)
                    worst[ends] = max(worst.get(ends, 0), int(timeouts, 16))
    return worst


def _kernel_address(text: str) -> str:
    """`10.0.0.1` from `0100000A:1F90`: 32-bit words, each in the host's byte order."""
    digits = text.partition(":")[0]
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(address, "ipv4_mapped", None) or address)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET

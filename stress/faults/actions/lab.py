"""What a fault can ask of a lab, and the lease that keeps the fault in force.

The lab's supervisor owns the switch and the raylets, so it is the one that changes them. A fault
lasts only as long as the connection that asked for it. So it heals when the asker dies, however
that happens, and if the supervisor dies the whole network goes with it.
"""

import contextlib
import json
import os
import select
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from stress.errors import CannotStart

LAB_NODE_VARIABLE = "EPSTRESS_LAB_NODE"
# A memory file system that exists only inside a lab.
LAB_FOLDER = Path("/run/epstress-lab")
LAB_SOCKET = LAB_FOLDER / "faults.sock"
REPLY_DEADLINE_S = 10.0
MAX_MESSAGE_BYTES = 65536


@dataclass(frozen=True)
class LabRequest:
    """One fault, in the lab's own node numbers."""

    kind: Literal["partition", "loss", "throttle", "flap", "kill_node", "freeze_node"]
    # The (from, to) directions of the data network that a network fault acts on.
    paths: tuple[tuple[int, int], ...] = ()
    node: int = 0
    # None: until the lease ends.
    duration_s: float | None = None
    fraction: float = 1.0
    rate_bytes_per_s: float = 0.0
    down_s: float = 0.0
    up_s: float = 0.0


def lab_node() -> int | None:
    """The lab node that this process runs on, or None outside a lab."""
    index = os.environ.get(LAB_NODE_VARIABLE, "")
    return int(index) if index.isdecimal() and LAB_SOCKET.is_socket() else None


class LabLease:
    """A fault in force. It has been applied when the constructor returns."""

    def __init__(self, request: LabRequest) -> None:
        if lab_node() is None:
            raise CannotStart(
                f"fault '{request.kind}' changes the network, so it runs only inside "
                "`epstress lab`. On a real fabric, use fault 'command'."
            )
        # Packets that the fault had acted on when last counted. None for a fault on processes.
        self.packets: int | None = None
        self._ended = False
        # Packet boundaries keep the two replies apart without any framing.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(REPLY_DEADLINE_S)
        try:
            self._socket.connect(str(LAB_SOCKET))
            self._socket.send(json.dumps(asdict(request)).encode())
            self._reply()
        except (OSError, CannotStart) as error:
            self._socket.close()
            raise CannotStart(f"the lab did not apply '{request.kind}': {error}") from error

    def ended(self) -> bool:
        """Whether the fault has healed. Never waits."""
        if not self._ended and select.select([self._socket], [], [], 0)[0]:
            self._take_count()
        return self._ended

    def count(self) -> int | None:
        """The packets that it has acted on so far."""
        if not self.ended():
            # If it has just ended, its last reply is waiting to be read.
            with contextlib.suppress(ConnectionError):
                self._socket.send(b"?")
            self._take_count()
        return self.packets

    def end(self) -> None:
        """Heal the fault, and return once it has healed."""
        if not self.ended():
            self._socket.shutdown(socket.SHUT_WR)
            self._take_count()

    def __enter__(self) -> "LabLease":
        return self

    def __exit__(self, *error: object) -> None:
        self.end()

    def _take_count(self) -> None:
        self._ended = True
        try:
            reply = self._reply()
            self.packets, self._ended = reply["packets"], not reply.get("in_force")
        finally:
            if self._ended:
                self._socket.close()

    def _reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(
            self._socket.recv(MAX_MESSAGE_BYTES) or b'{"error": "the lab hung up"}'
        )
        if "error" in reply:
            raise CannotStart(reply["error"])
        return reply


def both_ways(a: int, b: int) -> tuple[tuple[int, int], ...]:
    return ((a, b), (b, a))

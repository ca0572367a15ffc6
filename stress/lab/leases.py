"""The lab's side of a `LabLease`: one connection holds one fault, undone when it closes."""

import contextlib
import json
import math
import select
import signal
import socket
import threading
import time
from collections.abc import Callable

from stress.errors import CannotStart
from stress.faults.actions.lab import LAB_SOCKET, MAX_MESSAGE_BYTES, REPLY_DEADLINE_S, LabRequest
from stress.lab import switch
from stress.lab.nodes import HEAD, signal_all


def serve(nodes: int) -> None:
    """Start taking requests, in the background."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(LAB_SOCKET))
    listener.listen()

    def accept() -> None:
        while True:
            holder = _LeaseServer(listener.accept()[0], nodes)
            threading.Thread(target=holder.serve, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


class _LeaseServer:
    def __init__(self, connection: socket.socket, nodes: int) -> None:
        self._connection = connection
        self._nodes = nodes
        self._duration_s = math.inf
        self._end_s = math.inf
        self._count: Callable[[], int | None] = lambda: None

    def serve(self) -> None:
        with self._connection:
            self._connection.settimeout(REPLY_DEADLINE_S)
            try:
                request = LabRequest(**json.loads(self._connection.recv(MAX_MESSAGE_BYTES)))
                self._say(packets=self._apply(request))
            except (CannotStart, OSError, TypeError, ValueError) as error:
                self._say(error=str(error))
            # Closing on a question that is unread would reset the connection, and lose the reply.
            with contextlib.suppress(OSError):
                self._connection.settimeout(None)
                while self._connection.recv(MAX_MESSAGE_BYTES):
                    pass

    def _apply(self, request: LabRequest) -> int | None:
        for node in (request.node, *(end for path in request.paths for end in path)):
            if node not in range(self._nodes):
                raise CannotStart(f"this lab has nodes 0 to {self._nodes - 1}, and no node {node}")
        if request.duration_s is not None:
            self._duration_s = request.duration_s
        if request.kind not in ("kill_node", "freeze_node"):
            return switch.impair(request, self._applied, self._hold)
        if request.node == HEAD:
            raise CannotStart("the head runs the lab's command and cannot be stopped whole")
        if request.kind == "kill_node":
            signal_all(request.node, signal.SIGKILL)
            self._applied()
            return None
        try:
            signal_all(request.node, signal.SIGSTOP)
            self._applied()
            self._hold(math.inf)
        finally:
            signal_all(request.node, signal.SIGCONT)
        return None

    def _applied(self, count: Callable[[], int | None] = lambda: None) -> None:
        self._count = count
        self._end_s = time.monotonic() + self._duration_s
        self._say(applied=True)

    def _hold(self, wait_s: float) -> bool:
        until_s = min(time.monotonic() + wait_s, self._end_s)
        while (left_s := until_s - time.monotonic()) > 0:
            if select.select([self._connection], [], [], None if math.isinf(left_s) else left_s)[0]:
                if not self._connection.recv(MAX_MESSAGE_BYTES):
                    return False
                self._say(packets=self._count(), in_force=True)
        return time.monotonic() < self._end_s

    def _say(self, **reply: object) -> None:
        # A holder that has died needs no answer.
        with contextlib.suppress(OSError):
            self._connection.send(json.dumps(reply).encode())

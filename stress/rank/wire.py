"""The messages between an agent and its fork server: JSON, with file descriptors attached."""

import json
import signal
import socket
from collections.abc import Sequence
from typing import Any

DUMP_STACKS = signal.SIGUSR1
_MAX_BYTES, _MAX_FDS = 2**16, 8


def send(channel: socket.socket, message: Sequence[Any], fds: Sequence[int] = ()) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], fds)


def receive(channel: socket.socket) -> tuple[list[Any], list[int]]:
    """The message is empty once the other end is gone."""
    try:
        data, fds, _, _ = socket.recv_fds(channel, _MAX_BYTES, _MAX_FDS)
    except ConnectionError:
        return [], []
    return json.loads(data or "[]"), fds

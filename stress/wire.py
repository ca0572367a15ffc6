"""Messages between two processes of one host: JSON, with file descriptors attached."""

import json
import socket
from collections.abc import Sequence
from typing import Any

# Linux passes at most 253 descriptors in one message.
_MAX_BYTES, _MAX_FDS = 2**17, 253


def send(channel: socket.socket, message: Sequence[Any], fds: Sequence[int] = ()) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], fds)


def receive(channel: socket.socket) -> tuple[list[Any], list[int]]:
    """The message is empty once the other end is gone."""
    try:
        data, fds, _, _ = socket.recv_fds(channel, _MAX_BYTES, _MAX_FDS)
    except ConnectionError:
        return [], []
    return json.loads(data or "[]"), fds

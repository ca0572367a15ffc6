"""The driver's hold on the load process, and the requests in each engine's words."""

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from stress.errors import CannotStart
from stress.kinds import Ending
from stress.scenario.server import API_KEY_VARIABLE
from stress.targets.server.load.messages import Abandon, Endpoint, Order, Update

_BOOT = """import json, sys
sys.path[:] = json.loads(sys.argv[1])
from stress.targets.server.load.generator import main
main(int(sys.argv[2]))"""


class LoadClient:
    def __init__(self, url: str, origin_ns: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps(sys.path), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # A Ctrl-C is for the driver, which still needs to hear how each request ended.
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        key = os.environ.get(API_KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tell(Endpoint(url=url, headers=headers, origin_ns=origin_ns))

    def submit(self, orders: list[Order]) -> None:
        self._tell(orders)

    def abandon(self, ending: Ending) -> None:
        self._tell(Abandon(ending))

    def updates(self, wait_s: float = 0.0) -> Iterator[Update]:
        try:
            while self._connection.poll(wait_s):
                yield self._connection.recv()
                wait_s = 0.0
        except (EOFError, OSError):
            raise CannotStart("the process that sends the load has died") from None

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _tell(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise CannotStart("the process that sends the load has died") from None


def completion(
    engine: str, model: str, prompt: Sequence[int], output: int, dp_rank: int | None, canary: bool
) -> tuple[bytes, dict[str, str]]:
    """The body and the headers of a greedy request for exactly `output` tokens."""
    body: dict[str, Any] = {
        "model": model,
        "prompt": prompt,
        "max_tokens": output,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
        "stream_options": {"include_usage": True},
        # A prompt that was sent before must be computed again, and not taken from a cache.
        "cache_salt": secrets.token_hex(8),
    }
    if canary:
        body["logprobs"] = 0
    headers = {}
    if dp_rank is not None and engine == "vllm":
        headers["X-data-parallel-rank"] = str(dp_rank)
    elif dp_rank is not None:
        body["routed_dp_rank"] = dp_rank
    return json.dumps(body, separators=(",", ":")).encode(), headers

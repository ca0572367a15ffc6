"""How punctually the load process sends while it holds thousands of streams open on one core.

The server is a bare socket on the other core, which writes a token to each stream at a set rate.
It notes when each request arrives, so the load process's own account is checked from outside.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import resource
import socket
import sys
import time

import numpy as np

from stress.kinds import Ending
from stress.targets.server.load.client import LoadClient, completion
from stress.targets.server.load.messages import Order

TARGET_S = 0.010
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nConnection: close\r\n\r\n"


def event(finish_reason: str | None) -> bytes:
    choice = {"index": 0, "text": " token", "logprobs": None, "finish_reason": finish_reason}
    about = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 0, "model": "m"}
    return b"data: %s\n\n" % json.dumps({**about, "choices": [choice], "usage": None}).encode()


def serve(listener: socket.socket, tokens: int, gap_s: float, arrivals, core: int) -> None:
    os.sched_setaffinity(0, {core})
    token, last = event(None), event("length")

    class Stream(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.left = transport, tokens

        def data_received(self, data):
            if data.startswith(b"GET"):
                self.transport.write(HEAD % b"application/json" + b'{"data": [{"id": "m"}]}')
                self.transport.close()
            elif found := re.search(rb"X-Number: (\d+)", data):
                arrivals[int(found[1])] = time.monotonic()
                self.transport.write(HEAD % b"text/event-stream")
                self.write()

        def write(self):
            self.left -= 1
            self.transport.write(token if self.left else last)
            if self.left:
                loop.call_later(gap_s, self.write)
            else:
                self.transport.close()

    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(Stream, sock=listener, backlog=8192))
    loop.run_forever()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=5000, help="open at once")
    parser.add_argument("--tokens-per-s", type=float, default=2.0, help="on each stream")
    parser.add_argument("--lifetime", type=float, default=20.0, help="of a stream, in seconds")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    tokens = round(arguments.lifetime * arguments.tokens_per_s) + 1
    # Poisson arrivals, 5% more than it takes, for the time to fill up and as long again.
    count, rate = round(2.1 * arguments.streams), 1.05 * arguments.streams / arguments.lifetime
    due_s = 3 + np.random.default_rng(0).exponential(1 / rate, count).cumsum()
    own_core, other_core = sorted(os.sched_getaffinity(0))[:2]
    listener, arrivals = (
        socket.create_server(("127.0.0.1", 0)),
        multiprocessing.RawArray("d", count),
    )
    settings = (listener, tokens, 1 / arguments.tokens_per_s, arrivals, other_core)
    multiprocessing.Process(target=serve, args=settings, daemon=True).start()
    body, _ = completion("vllm", "m", list(range(100, 356)), tokens, None, canary=False)
    os.sched_setaffinity(0, {own_core})
    origin_ns = time.monotonic_ns()
    client = LoadClient(f"http://127.0.0.1:{listener.getsockname()[1]}", origin_ns)
    os.sched_setaffinity(0, {other_core})
    replies, given = [], 0
    while len(replies) < count:
        ahead = int(np.searchsorted(due_s, (time.monotonic_ns() - origin_ns) / 1e9 + 8))
        client.submit(
            [
                Order(
                    id=number,
                    due_s=float(due_s[number]),
                    body=body,
                    headers={"X-Number": str(number)},
                    output_tokens=tokens,
                )
                for number in range(given, ahead)
            ]
        )
        given = ahead
        replies += [reply for update in client.updates(0.1) for reply in update.replies]
    client.close()
    replies.sort(key=lambda reply: reply.id)
    sent_s, ends_s = np.array([r.sent_s for r in replies]), np.sort([r.end_s for r in replies])
    open_then = np.arange(count) - np.searchsorted(ends_s, sent_s)
    is_full = open_then >= arguments.streams
    completed = sum(reply.ending is Ending.COMPLETED for reply in replies)
    print(f"{completed:,} of {count:,} completed; at most {open_then.max():,} were open")
    if not is_full.any():
        return 1
    print(f"{is_full.sum():,} were sent while {arguments.streams:,} or more were open. Of those:")
    arrived_s = np.array(arrivals) - origin_ns / 1e9
    for name, times_s in (("sent", sent_s), ("read by the server", arrived_s)):
        median, tail, worst = np.percentile((times_s - due_s)[is_full], [50, 99, 100]) * 1e3
        print(f"{name}: p50 {median:.1f} ms late, p99 {tail:.1f} ms, at most {worst:.1f} ms")
    return int(completed < count or np.percentile((sent_s - due_s)[is_full], 99) > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())

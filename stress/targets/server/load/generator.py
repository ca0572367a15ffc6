"""The load process. It sends each request on time, and checks /health beside them.

It is a process of its own, so that nothing that the driver does can make a request late. It ends
when its connection to the driver closes.
"""

import asyncio
import contextlib
import gc
import itertools
import os
import queue
import resource
import sys
import threading
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import aiohttp

from stress.kinds import Ending
from stress.targets.server.load.messages import (
    Abandon,
    Endpoint,
    HealthCheck,
    Identity,
    Order,
    Reply,
    Update,
)
from stress.targets.server.load.stream import stream

_UPDATE_S = 0.05
# Of a longer pause of this process, only this much counts as waiting for the server.
_LONGEST_TICK_S = 0.25
_HEALTH_EVERY_S, _HEALTH_TIMEOUT_S = 0.5, 5.0
_READY_EVERY_S = 0.25
_TICKS_PER_FULL_COLLECTION, _FEW_STREAMS = 600, 500
_ASKING_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)
# One event may hold the ids of a whole prompt.
_MAX_LINE_BYTES = 2**25


class LoadGenerator:
    def __init__(self, endpoint: Endpoint, outbox: "queue.SimpleQueue[Update]") -> None:
        self._endpoint, self._outbox = endpoint, outbox
        self._loop = asyncio.get_running_loop()
        self._update = Update()
        self._waiting: dict[int, asyncio.TimerHandle] = {}
        self._open: dict[int, asyncio.Task[None]] = {}
        self._abandoned_as = Ending.STOPPED
        self._waited_s = 0.0
        self._unserved_since_s: float | None = None
        tracing = aiohttp.TraceConfig()
        tracing.on_request_chunk_sent.append(self._note_sent)
        self._session = aiohttp.ClientSession(
            # A kept connection that the server closes just then would pass for a failure.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Content-Type": "application/json", **endpoint.headers},
            trace_configs=[tracing],
            read_bufsize=_MAX_LINE_BYTES,
        )

    async def run(self) -> None:
        await asyncio.gather(self._report(), self._watch_health())

    def take(self, message: list[Order] | Abandon) -> None:
        if isinstance(message, Abandon):
            self._abandoned_as = message.ending
            for order_id, timer in self._waiting.items():
                timer.cancel()
                self._update.replies.append(Reply(id=order_id, ending=Ending.WITHDRAWN))
            self._waiting.clear()
            for task in self._open.values():
                task.cancel()
            return
        for order in message:
            delay_s = order.due_s - self._now_s()
            self._waiting[order.id] = self._loop.call_later(delay_s, self._send, order)

    def _now_s(self) -> float:
        return (time.monotonic_ns() - self._endpoint.origin_ns) / 1e9

    def _send(self, order: Order) -> None:
        del self._waiting[order.id]
        reply, url = Reply(id=order.id), f"{self._endpoint.url}/v1/completions"
        task = self._loop.create_task(stream(self._session, url, order, reply, self._note_token))
        task.add_done_callback(lambda task: self._note_end(task, reply))
        self._open[order.id] = task
        self._update.sent.append(order.id)
        self._unserved_since_s = self._unserved_since_s or self._now_s()

    async def _note_sent(self, session: Any, context: SimpleNamespace, chunk: Any) -> None:
        if context.trace_request_ctx:
            context.trace_request_ctx["reply"].sent_s = self._now_s()

    def _note_token(self, reply: Reply) -> None:
        now_s, self._waited_s = self._now_s(), 0.0
        self._unserved_since_s = now_s
        if reply.last_token_s is None:
            reply.first_token_s = now_s
            self._update.answering.append(reply.id)
        else:
            reply.longest_gap_s = max(reply.longest_gap_s or 0.0, now_s - reply.last_token_s)
        reply.last_token_s = now_s

    def _note_end(self, task: "asyncio.Task[None]", reply: Reply) -> None:
        if task.cancelled():
            reply.ending = self._abandoned_as
        elif error := task.exception():
            reply.ending, reply.message = Ending.UNSENT, f"a bug in epstress: {error!r}"
        reply.end_s = self._now_s()
        del self._open[reply.id]
        self._update.replies.append(reply)
        if not self._open:
            self._waited_s = 0.0
            self._unserved_since_s = self._unserved_since_s if reply.ending.is_failure else None

    async def _report(self) -> None:
        for tick in itertools.count():
            before_s, was_waiting = self._now_s(), bool(self._open)
            await asyncio.sleep(_UPDATE_S)
            self._update.waited_s = self._waited_s
            self._update.unserved_since_s = self._unserved_since_s
            if was_waiting and self._open:
                self._waited_s += min(self._now_s() - before_s, _LONGEST_TICK_S)
            update, self._update = self._update, Update()
            self._outbox.put(update)
            # Python's own collections would stop the sending for 50 ms once thousands of streams
            # are open. Young objects are few each time, and old ones wait until streams are few.
            is_due = tick % _TICKS_PER_FULL_COLLECTION == 0 and len(self._open) < _FEW_STREAMS
            gc.collect(2 if is_due else 0)

    async def _watch_health(self) -> None:
        while (identity := await self._identify()) is None:
            await asyncio.sleep(_READY_EVERY_S)
        self._update.identity = identity
        while True:
            asked_s, status = self._now_s(), None
            with contextlib.suppress(*_ASKING_ERRORS):
                status, _ = await self._get("/health")
            self._update.health.append(HealthCheck(asked_s, status, self._now_s() - asked_s))
            await asyncio.sleep(asked_s + _HEALTH_EVERY_S - self._now_s())

    async def _identify(self) -> Identity | None:
        try:
            for path in ("/health", "/v1/models"):
                status, models = await self._get(path)
                if status != 200:
                    self._update.problem = f"{path} answers HTTP {status}"
                    self._update.problem_status = status
                    return None
            # vLLM has the first of these, and SGLang the second.
            about = (await self._get("/version"))[1] or (await self._get("/server_info"))[1] or {}
            model, version = models["data"][0], about.get("version")
            return Identity(
                model=str(model["id"]),
                version=version and str(version),
                owner=model.get("owned_by"),
            )
        except _ASKING_ERRORS as error:
            self._update.problem = str(error) or "it does not answer"
        except (ValueError, LookupError, TypeError, AttributeError):
            self._update.problem = "/v1/models does not name a model"
        return None

    async def _get(self, path: str) -> tuple[int, Any]:
        """The status, and the JSON of a successful answer."""
        timeout = aiohttp.ClientTimeout(total=_HEALTH_TIMEOUT_S)
        url = self._endpoint.url + path
        async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
            has_json = response.status == 200 and response.content_type == "application/json"
            return response.status, await response.json() if has_json else None


async def _serve(driver: Connection) -> None:
    loop, outbox = asyncio.get_running_loop(), queue.SimpleQueue[Update]()
    generator = LoadGenerator(driver.recv(), outbox)

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                loop.call_soon_threadsafe(generator.take, driver.recv())
        os._exit(0)

    def tell() -> None:
        with contextlib.suppress(OSError):
            while True:
                driver.send(outbox.get())

    for work in (listen, tell):
        threading.Thread(target=work, daemon=True).start()
    await generator.run()


def main(descriptor: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.freeze()
    gc.disable()
    sys.setswitchinterval(0.001)
    asyncio.run(_serve(Connection(descriptor)))

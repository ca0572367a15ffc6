"""A stand-in for an engine's API and processes, to test epstress's own accounting and cleaning.

It shows nothing of how a real engine behaves: `tests/engines` does that. Its ranks are `cat`
under vLLM's titles, and each token takes an echo from every one of them.
"""

import argparse
import asyncio
import contextlib
import json
import mmap
import os
import random
import shutil
import socket
import threading
from pathlib import Path

from aiohttp import web

MAX_TOKENS = 5000


class StandIn:
    def __init__(self, gap_s=0.0):
        self.gap_s = gap_s
        self.ranks = []
        # What it does to a request that is no canary, and to each canary's log-probabilities.
        self.behaviour = "complete"
        self.shift = lambda dp_rank: 0.0
        self.health = lambda: 200
        self.key = None
        self.seen = []
        self._step = asyncio.Lock()

    def app(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        return app

    async def _health(self, request):
        return web.Response(status=self.health())

    async def _models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        return web.json_response({"data": [{"id": "stand-in", "owned_by": "vllm"}]})

    async def _echo(self):
        async with self._step:
            for rank in self.ranks:
                rank.stdin.write(b".")
                await rank.stdout.readexactly(1)

    async def _complete(self, request):
        body, dp_rank = await request.json(), request.headers.get("X-data-parallel-rank")
        wanted, is_a_canary = body["max_tokens"], "logprobs" in body
        # The canaries' company before the load is let through as well.
        behaviour = "complete" if is_a_canary or wanted == 8 else self.behaviour
        self.seen.append((dp_rank, len(body["prompt"]), is_a_canary))
        if len(body["prompt"]) > MAX_TOKENS:
            return web.Response(status=400, text="the prompt is too long")
        if behaviour == "error":
            return web.Response(status=500, text="engine dead")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            await self._stream(request, response, body, dp_rank, behaviour)
        return response

    async def _stream(self, request, response, body, dp_rank, behaviour):
        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        if dp_rank == "7":
            await send({"error": {"message": "there is no such DP rank", "code": 400}})
            return
        wanted, drawn = body["max_tokens"], random.Random(str(body["prompt"][:32]))
        count = {"complete": wanted, "endless": 10**9}.get(behaviour, 1)
        for index in range(count):
            await asyncio.sleep(self.gap_s)
            try:
                await asyncio.shield(self._echo())
            except asyncio.IncompleteReadError:
                await send({"error": {"message": "a rank has gone"}})
                return
            logprob = -1 - 3 * drawn.random() + (self.shift(dp_rank) if "logprobs" in body else 0)
            choice = {
                "token_ids": [drawn.randrange(999)],
                "logprobs": {"token_logprobs": [logprob]},
            }
            reason = "length" if index == wanted - 1 else None
            await send({"choices": [choice | {"finish_reason": reason}]})
        if behaviour == "own_count":
            await send({"choices": [{"token_ids": [], "finish_reason": "length"}]})
            count = wanted
        elif behaviour in ("error_event", "late_error"):
            await asyncio.sleep(2 * (behaviour == "late_error"))
            await send({"error": {"message": "engine dead"}})
        elif behaviour == "garbage":
            await response.write(b"data: <html>\n\n")
        elif behaviour == "disconnect":
            request.transport.abort()
        while behaviour == "keep_alive":
            await response.write(b": ping\n\n")
            await asyncio.sleep(0.05)
        await send({"choices": [], "usage": {"completion_tokens": count}})
        await response.write(b"data: [DONE]\n\n")


@contextlib.contextmanager
def serving(stand_in):
    """Serves it from a thread, and gives its URL."""
    loop, listener = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    runner = web.AppRunner(stand_in.app(), shutdown_timeout=0.1, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _main(options):
    stand_in = StandIn(options.gap)
    if options.shared_file:
        with Path(options.shared_file).open("w+b") as file:
            file.truncate(64)
            stand_in.memory = mmap.mmap(file.fileno(), 64)
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    for dp_rank in range(options.ranks):
        title = f"VLLM::EngineCore_DP{dp_rank}"
        rank = await asyncio.create_subprocess_exec(title, executable=shutil.which("cat"), **pipes)
        stand_in.ranks.append(rank)
    runner = web.AppRunner(stand_in.app(), handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", options.port, backlog=8192).start()
    ends = [asyncio.ensure_future(rank.wait()) for rank in stand_in.ranks] or [asyncio.Future()]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gap", type=float, default=0.0)
    parser.add_argument("--shared-file")
    asyncio.run(_main(parser.parse_args()))

"""Sends one streamed completion, and finds out how it really ended."""

import errno
import json
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from stress.kinds import Ending
from stress.targets.server.load.messages import Order, Reply

_MAX_MESSAGE = 500
# These say that the client's own host ran out of something.
_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


async def stream(
    session: aiohttp.ClientSession,
    url: str,
    order: Order,
    reply: Reply,
    on_token: Callable[[Reply], None],
) -> None:
    """Fills in `reply` as it goes, so that it is right whenever the request is abandoned."""
    try:
        async with session.post(
            url,
            data=order.body,
            headers=order.headers,
            allow_redirects=False,
            trace_request_ctx={"reply": reply},
        ) as response:
            reply.status = response.status
            if response.status == 200 and response.content_type == "text/event-stream":
                reply.ending = await _read_events(response, order, reply, on_token)
            else:
                refusal = Ending.ERROR if response.status >= 500 else Ending.REJECTED
                reply.ending = Ending.MALFORMED if response.status == 200 else refusal
                said = await response.content.read(_MAX_MESSAGE)
                reply.message = f"HTTP {response.status}: {said.decode(errors='replace')}"
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        is_ours = getattr(error, "errno", None) in _OWN_ERRORS
        reply.ending = Ending.UNSENT if is_ours else Ending.DISCONNECTED
        reply.message = f"{type(error).__name__}: {error}"[:_MAX_MESSAGE]


async def _read_events(
    response: aiohttp.ClientResponse, order: Order, reply: Reply, on_token: Callable[[Reply], None]
) -> Ending:
    finish_reason, has_ids = None, False
    if order.cancel_after == 0:
        return Ending.CANCELLED
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        try:
            event = json.loads(data)
            if "error" in event or event.get("object") == "error":
                error = event.get("error", event)
                reply.message = json.dumps(error)[:_MAX_MESSAGE]
                # vLLM refuses some requests only after it has begun the stream.
                is_refusal = isinstance(error, dict) and error.get("code") in range(400, 500)
                return Ending.REJECTED if is_refusal and not reply.tokens else Ending.ERROR_EVENT
            for choice in event.get("choices") or ():
                finish_reason = choice.get("finish_reason") or finish_reason
                ids = choice.get("token_ids")
                has_ids |= ids is not None
                reply.tokens += len(ids or ()) if has_ids else 1
                if order.keeps_answer:
                    _keep_answer(choice, reply)
                if ids or not has_ids:
                    on_token(reply)
            # An older engine sends no ids, and an event may hold several tokens.
            if (usage := event.get("usage")) and not has_ids:
                reply.tokens = max(0, min(int(usage["completion_tokens"]), order.output_tokens + 2))
        except (ValueError, OverflowError, TypeError, KeyError, AttributeError):
            reply.message = f"not a completion: {data[:_MAX_MESSAGE].decode(errors='replace')}"
            return Ending.MALFORMED
        if order.cancel_after is not None and reply.tokens >= order.cancel_after:
            return Ending.CANCELLED
        # The last event may carry only the reason for the end.
        if reply.tokens > order.output_tokens + 1:
            break
    if finish_reason == "length" and reply.tokens == order.output_tokens:
        return Ending.COMPLETED
    reply.message = (
        f"{reply.tokens} of {order.output_tokens} tokens came, with finish_reason {finish_reason}"
    )
    return Ending.MALFORMED if reply.tokens > order.output_tokens else Ending.TRUNCATED


def _keep_answer(choice: dict[str, Any], reply: Reply) -> None:
    logprobs = choice.get("logprobs") or {}
    reply.answer_tokens += choice.get("token_ids") or logprobs.get("tokens") or ()
    # An engine writes NaN as null.
    values = logprobs.get("token_logprobs") or ()
    reply.logprobs += [float("nan" if value is None else value) for value in values]

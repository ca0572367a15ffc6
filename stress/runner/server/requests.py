"""Every request of a run, from its order to its row in `requests`."""

import itertools
import math
import statistics
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stress.analysis.server_evidence import LongPrompt
from stress.errors import CannotStart
from stress.history.records import FailureRow, HealthRow, RequestRow
from stress.history.results.server import ServerLatency
from stress.kinds import Ending, FailureKind, Phase, Word
from stress.runner.recorder import Recorder
from stress.scenario.server import API_KEY_VARIABLE
from stress.targets.server.load.client import LoadClient, completion
from stress.targets.server.load.messages import Identity, Order, Reply, Update

# Every vocabulary has these ids, and its special tokens lie outside them.
_TOKEN_IDS = (10, 1000)
_LONG_PROMPT_TOKENS = 4096
_MOST_OBSERVED = 32
_FEWEST_FOR_P99 = 100


class Role(Word):
    LOAD = "load"
    LONG_CONTEXT = "long_context"
    # Canaries before the load, and those that are checked against them.
    CALIBRATION = "calibration"
    CANARY = "canary"


@dataclass(kw_only=True)
class Request:
    role: Role
    prompt: Sequence[int]
    output: int
    due_s: float
    dp_rank: int | None = None
    cancel_after: int | None = None
    # For a canary. It gets the completed reply, and returns its distance from the reference.
    check: Callable[[Reply], float | None] | None = None
    is_sent: bool = False
    is_answering: bool = False
    ending: Ending | None = None


def random_prompt(tokens: int, *seed: int) -> Sequence[int]:
    return array(
        "H", np.random.default_rng(seed).integers(*_TOKEN_IDS, tokens, np.uint16).tobytes()
    )


class RequestBook:
    def __init__(self, engine: str, url: str, record: Recorder) -> None:
        self._engine, self._record = engine, record
        self._client = LoadClient(url, record.origin_ns)
        self._ids = itertools.count()
        self._unended: dict[int, Request] = {}
        self._first_token_s, self._token_gap_s, self._lag_s = array("d"), array("d"), array("d")
        self._observed = 0
        # When each request that was completed after the first observation had been sent.
        self._late_successes_s: list[float] = []
        self.is_closed = False
        self.identity: Identity | None = None
        # Why the server has no identity yet.
        self.problem = "it does not answer"
        # For how long requests have been open and none has had a token.
        self.waited_s = self.longest_wait_s = 0.0
        self.unserved_since_s: float | None = None
        # The longest that one request went without a token.
        self.longest_gap_s = 0.0
        self.health: list[HealthRow] = []
        # Of the load, and of every request.
        self.endings = Counter[Ending]()
        self.all_endings = Counter[Ending]()
        # What the first request that was rejected, or could not be sent, was told.
        self.refusal: str | None = None

    @property
    def is_idle(self) -> bool:
        return not self._unended

    @property
    def has_open_load(self) -> bool:
        return any(one.is_sent and one.check is None for one in self._unended.values())

    @property
    def long_prompts(self) -> tuple[LongPrompt, ...]:
        waiting = (one for one in self._unended.values() if one.is_sent and not one.is_answering)
        prompts = (LongPrompt(tokens=len(one.prompt), dp_rank=one.dp_rank) for one in waiting)
        return tuple(dict.fromkeys(one for one in prompts if one.tokens >= _LONG_PROMPT_TOKENS))

    def submit(self, requests: Sequence[Request]) -> None:
        assert self.identity is not None
        orders = []
        for one in requests:
            is_a_canary = one.check is not None
            body, headers = completion(
                self._engine,
                self.identity.model,
                [*one.prompt],
                one.output,
                one.dp_rank,
                is_a_canary,
            )
            self._unended[number := next(self._ids)] = one
            orders.append(
                Order(
                    id=number,
                    due_s=one.due_s,
                    body=body,
                    headers=headers,
                    output_tokens=one.output,
                    cancel_after=one.cancel_after,
                    keeps_answer=is_a_canary,
                )
            )
        if orders:
            self._client.submit(orders)

    def abandon(self, ending: Ending) -> None:
        self._client.abandon(ending)

    def listen(self, wait_s: float = 0.0) -> None:
        for update in self._client.updates(wait_s):
            self._take(update)

    def close(self) -> None:
        """Whatever the load process has not accounted for is recorded as stopped."""
        self._client.close()
        self.is_closed = True
        for number, one in list(self._unended.items()):
            ending = Ending.STOPPED if one.is_sent else Ending.WITHDRAWN
            self._end(Reply(id=number, ending=ending, end_s=self._record.now_s()))

    def first_success_after(self, time_s: float) -> float:
        """When the first request was sent that a server completed after its failure, if ever."""
        return min((one for one in self._late_successes_s if one > time_s), default=math.inf)

    def latency(self) -> ServerLatency | None:
        figures = {}
        for name, times_s in (
            ("first_token", self._first_token_s),
            ("token_gap", self._token_gap_s),
        ):
            if times_s:
                figures[f"{name}_us"] = statistics.median(times_s) * 1e6
            if len(times_s) >= _FEWEST_FOR_P99:
                figures[f"{name}_p99_us"] = float(np.percentile(times_s, 99)) * 1e6
        return ServerLatency(**figures) if figures else None

    def send_lag_p99_s(self) -> float | None:
        return float(np.percentile(self._lag_s, 99)) if self._lag_s else None

    def _take(self, update: Update) -> None:
        if update.problem_status in (401, 403):
            raise CannotStart(f"{update.problem}: export the server's key as {API_KEY_VARIABLE}")
        owner = update.identity.owner if update.identity else None
        if owner in ("vllm", "sglang") and owner != self._engine:
            raise CannotStart(f"server.engine is {self._engine}, and the server is {owner}")
        self.identity = self.identity or update.identity
        self.problem, self.waited_s = update.problem or self.problem, update.waited_s
        self.unserved_since_s = update.unserved_since_s
        self.longest_wait_s = max(self.longest_wait_s, self.waited_s)
        checks = [HealthRow(**vars(check)) for check in update.health]
        self.health += checks
        self._record.append([*checks])
        for number in update.sent:
            self._unended[number].is_sent = True
        for number in update.answering:
            self._unended[number].is_answering = True
        for reply in update.replies:
            self._end(reply)

    def _end(self, reply: Reply) -> None:
        request = self._unended.pop(reply.id)
        request.ending = ending = reply.ending
        if ending is Ending.WITHDRAWN:
            return
        is_complete = ending is Ending.COMPLETED
        row = _row(request, reply, request.check(reply) if request.check and is_complete else None)
        self._record.append([row])
        self.all_endings[ending] += 1
        if request.role in (Role.LOAD, Role.LONG_CONTEXT):
            self.endings[ending] += 1
        if request.role is Role.LOAD and row.sent_s is not None:
            self._lag_s.append(row.sent_s - row.due_s)
            self.longest_gap_s = max(self.longest_gap_s, row.ttft_s or 0, row.max_gap_s or 0)
        if request.role is Role.LOAD and is_complete and row.ttft_s is not None:
            self._first_token_s.append(row.ttft_s)
            self._token_gap_s.extend(filter(None, [row.mean_gap_s]))
        if is_complete and self._record.observations:
            self._late_successes_s.append(row.sent_s or row.due_s)
        if ending in (Ending.REJECTED, Ending.UNSENT):
            self.refusal = self.refusal or reply.message
        if ending.is_failure and self._observed < _MOST_OBSERVED:
            self._observed += 1
            self._record.observe(_failure(reply), self._record.now_s() - reply.end_s)


def _row(request: Request, reply: Reply, distance: float | None) -> RequestRow:
    ttft_s = mean_gap_s = None
    if reply.first_token_s is not None and reply.last_token_s is not None:
        ttft_s = reply.first_token_s - (reply.sent_s or request.due_s)
        if reply.tokens > 1:
            mean_gap_s = (reply.last_token_s - reply.first_token_s) / (reply.tokens - 1)
    return RequestRow(
        request=reply.id,
        role=request.role,
        dp_rank=request.dp_rank,
        prompt_tokens=len(request.prompt),
        wanted_tokens=request.output,
        output_tokens=reply.tokens,
        due_s=request.due_s,
        sent_s=reply.sent_s,
        end_s=reply.end_s,
        ttft_s=ttft_s,
        mean_gap_s=mean_gap_s,
        max_gap_s=reply.longest_gap_s,
        status=reply.status,
        ending=reply.ending,
        message=reply.message,
        distance=distance,
    )


def _failure(reply: Reply) -> FailureRow:
    is_cut = reply.ending is Ending.DISCONNECTED
    return FailureRow(
        kind=FailureKind.NETWORK_ERROR if is_cut else FailureKind.REQUEST_FAILED,
        phase=Phase.UNKNOWN,
        message=f"request {reply.id} ended as {reply.ending}: {reply.message}",
        source="request",
        time_s=reply.end_s,
    )

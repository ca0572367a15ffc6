"""One attention group's scheduler: which of its requests run in a step, and for how many tokens."""

from collections import deque
from dataclasses import dataclass

from stress.scenario.serving import Scheduler
from stress.traffic.arrivals import Request

# A server turns requests away too, and an overloaded soak must not grow without end.
MAX_WAITING = 2**16


@dataclass(frozen=True)
class GroupBatch:
    # Of each request that decodes: its context, with this step's token.
    decodes: tuple[int, ...] = ()
    # Of each request that prefills: the tokens that are already cached, and this step's.
    prefills: tuple[tuple[int, int], ...] = ()
    # What the requests that have been admitted reserve of the KV budget.
    kv_tokens: int = 0
    # The `long_context` faults whose prompts start in this step.
    faults: tuple[int, ...] = ()
    # Those whose prompts end in it.
    prefilled_faults: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return len(self.decodes) + sum(new for _, new in self.prefills)

    @property
    def requests(self) -> int:
        return len(self.decodes) + len(self.prefills)

    def kv_chunk_each(self, kv_chunk: int) -> int:
        """The requests that prefill share one chunk of expanded keys."""
        return max(1, kv_chunk // max(1, len(self.prefills)))


class GroupScheduler:
    """A request reserves KV for its prompt and its whole output, so none is ever preempted."""

    def __init__(self, spec: Scheduler, prefill_chunk: int) -> None:
        self._spec = spec
        self._chunk = prefill_chunk
        self._waiting: deque[Request] = deque()
        # The request whose prefill is under way, and how much of it is cached.
        self._partial: tuple[Request, int] | None = None
        # Of each request that decodes: the tokens that it has, and will have at its end.
        self._decoding: list[tuple[int, int]] = []
        self._kv_tokens = 0
        self.finished = 0

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._partial or self._decoding)

    def add(self, request: Request) -> bool:
        """False if it is turned away. A fault's prompt goes to the head of the queue."""
        if request.prompt + request.output > self._spec.kv_tokens:
            return False
        if request.fault is not None:
            self._waiting.appendleft(request)
        elif len(self._waiting) < MAX_WAITING:
            self._waiting.append(request)
        else:
            return False
        return True

    def step(self) -> GroupBatch:
        mixed = self._spec.mixed_batches
        prefills, prefilled, faults = self._prefill(self._chunk - mixed * len(self._decoding))
        decodes: tuple[int, ...] = ()
        if mixed or not prefills:
            decodes = tuple(have for have, _ in self._decoding)
            self._decoding = [(have + 1, end) for have, end in self._decoding]
        whole = tuple(one.fault for one in prefilled if one.fault is not None)
        batch = GroupBatch(decodes, tuple(prefills), self._kv_tokens, tuple(faults), whole)
        # The last chunk of a prompt gives the first token of its output.
        self._decoding += [(one.prompt + 1, one.prompt + one.output) for one in prefilled]
        ended = [end for have, end in self._decoding if have == end]
        if ended:
            self._decoding = [(have, end) for have, end in self._decoding if have < end]
            self._kv_tokens -= sum(ended)
            self.finished += len(ended)
        return batch

    def _prefill(self, budget: int) -> tuple[list[tuple[int, int]], list[Request], list[int]]:
        prefills: list[tuple[int, int]] = []
        prefilled: list[Request] = []
        faults = []
        while budget > 0 and (self._partial or self._admit(len(prefilled))):
            assert self._partial is not None
            request, cached = self._partial
            if request.fault is not None and not cached:
                faults.append(request.fault)
            new = min(budget, request.prompt - cached)
            prefills.append((cached, new))
            budget -= new
            self._partial = (request, cached + new) if cached + new < request.prompt else None
            if self._partial is None:
                prefilled.append(request)
        return prefills, prefilled, faults

    def _admit(self, prefilled: int) -> bool:
        """First come, first served: a request that does not fit holds up those behind it."""
        if not self._waiting or len(self._decoding) + prefilled >= self._spec.max_num_seqs:
            return False
        needed = self._waiting[0].prompt + self._waiting[0].output
        if self._kv_tokens + needed > self._spec.kv_tokens:
            return False
        self._kv_tokens += needed
        self._partial = (self._waiting.popleft(), 0)
        return True

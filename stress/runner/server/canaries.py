"""Sends the canaries: before the load for their reference, then beside the load and after it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from stress.analysis.server.canaries import Answer, Canary, Judgement, Reference
from stress.errors import CannotStart
from stress.history.records import FailureRow
from stress.history.results.server import CanaryTotals
from stress.kinds import Ending, FailureKind, Phase
from stress.runner.server.requests import Request, Role, random_prompt
from stress.runner.server.watch import Watch
from stress.targets.server.load.messages import Reply

_PROMPTS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 4, 32, 8
# Rounding depends on what else is in the batch. These are the prompt lengths of the other requests
# on each rank in each round, and the seconds from one of the round's requests to the next.
_COMPANY = (((), 0.0), ((7, 61), 0.0), ((3, 130), 0.02), ((19, 45, 250), 0.05))
# An answer that is off is wrong if, asked this many times more, most of its rank's are off too.
_ASKED_AGAIN = 2 * _PROMPTS


class Canaries:
    def __init__(self, watch: Watch, dp_size: int | None, reference: Reference | None) -> None:
        self._watch, self._book, self._record = watch, watch.book, watch.record
        self._ranks: Sequence[int | None] = range(dp_size) if dp_size and dp_size > 1 else [None]
        self.reference = reference
        self._judged = Counter[Judgement]()
        # For each rank that is being asked again, what has come of that so far.
        self._rechecks: dict[int | None, list[Judgement]] = {}
        self._riding: Request | None = None
        self._turns = itertools.count()

    def calibrate(self) -> None:
        answers: defaultdict[Canary, list[Answer]] = defaultdict(list)
        for prompt in range(_PROMPTS):
            self._ask([(rank, prompt) for rank in self._ranks], answers)
        for lengths, gap_s in _COMPANY:
            self._ask(self._all(), answers, lengths, gap_s)
        if any(not len(a.tokens) == len(a.logprobs) > 0 for own in answers.values() for a in own):
            raise CannotStart("the server sends no log-probabilities, so no answer can be checked")
        self.reference = Reference(answers)
        if self.reference.flaw is not None:
            self._observe(f"before the load, {self.reference.flaw}")

    def ride_along(self, every_s: float, dp_ranks: Sequence[int] | None) -> None:
        """One at a time, and only where and when there is load, so that idle ranks stay idle."""
        last, now_s = self._riding, self._record.now_s()
        if last is not None and (last.ending is None or now_s - last.due_s < every_s):
            return
        if self._book.has_open_load:
            ranks = dp_ranks if dp_ranks and len(self._ranks) > 1 else self._ranks
            prompt, at = divmod(next(self._turns), len(ranks))
            (self._riding,) = self._send([(ranks[at], prompt % _PROMPTS)])

    def check_every_rank(self) -> None:
        self._send(self._all())
        self._watch.until(lambda: self._book.is_idle)

    def are_all_right(self, within_s: float) -> bool:
        """For a server that has failed, and is otherwise idle."""
        wanted = self._judged[Judgement.RIGHT] + len(self._ranks)
        self._send([(rank, 0) for rank in self._ranks])
        self._watch.for_at_most(within_s, lambda: self._book.is_idle)
        return self._judged[Judgement.RIGHT] == wanted

    def send_audited(self) -> None:
        """One prompt on the first DP rank, whose rows so come first in every rank's batch."""
        request = self._request(Role.CALIBRATION, (self._ranks[0], 0), lambda reply: None)
        request.output = 1
        self._book.submit([request])

    def totals(self) -> CanaryTotals | None:
        if self.reference is None:
            return None
        return CanaryTotals(
            checked=self._judged.total(),
            wrong=self._judged[Judgement.WRONG],
            unclear=self._judged[Judgement.OFF],
            noise=self.reference.noise,
            tolerance=self.reference.tolerance,
        )

    def _all(self) -> list[Canary]:
        return [(rank, prompt) for prompt in range(_PROMPTS) for rank in self._ranks]

    def _ask(
        self,
        canaries: list[Canary],
        answers: defaultdict[Canary, list[Answer]],
        company: Sequence[int] = (),
        gap_s: float = 0.0,
    ) -> None:
        role = Role.CALIBRATION
        requests = [self._request(role, one, partial(_keep, answers[one])) for one in canaries]
        for tokens, rank in itertools.product(company, self._ranks):
            prompt = random_prompt(tokens, 1, tokens)
            other = Request(role=role, prompt=prompt, output=_OUTPUT_TOKENS, due_s=0, dp_rank=rank)
            requests.append(other)
        now_s = self._record.now_s()
        for index, request in enumerate(reversed(requests)):
            request.due_s = now_s + gap_s * (index // len(self._ranks))
        self._book.submit(requests)
        self._watch.until(lambda: self._book.is_idle)
        if any(request.ending is not Ending.COMPLETED for request in requests):
            raise CannotStart(f"the server does not take the canaries: {self._book.refusal}")

    def _send(self, canaries: list[Canary]) -> list[Request]:
        requests = [self._request(Role.CANARY, one, partial(self._check, one)) for one in canaries]
        self._book.submit(requests)
        return requests

    def _request(
        self, role: Role, canary: Canary, check: Callable[[Reply], float | None]
    ) -> Request:
        dp_rank, prompt = canary
        return Request(
            role=role,
            prompt=random_prompt(_PROMPT_TOKENS, 0, prompt),
            output=_OUTPUT_TOKENS,
            due_s=self._record.now_s(),
            dp_rank=dp_rank,
            check=check,
        )

    def _check(self, canary: Canary, reply: Reply) -> float:
        assert self.reference is not None
        rank, answer = canary[0], _answer(reply)
        judgement = self.reference.judge(canary, answer)
        distance = self.reference.distance(canary, answer)
        if (again := self._rechecks.get(rank)) is not None:
            again.append(judgement)
            if judgement is Judgement.OFF and 2 * again.count(Judgement.OFF) > _ASKED_AGAIN:
                judgement = Judgement.WRONG
            if len(again) == _ASKED_AGAIN:
                del self._rechecks[rank]
        elif judgement is Judgement.OFF and not self._record.observations:
            self._rechecks[rank] = []
            self._send([(rank, turn % _PROMPTS) for turn in range(_ASKED_AGAIN)])
        self._judged[judgement] += 1
        if judgement is Judgement.WRONG and self._judged[judgement] <= _PROMPTS:
            where = "" if rank is None else f" on DP rank {rank}"
            self._observe(
                f"a canary{where} is {distance:.3g} nats from its answers before the load "
                f"(the tolerance is {self.reference.tolerance:.2g})"
            )
        return distance

    def _observe(self, message: str) -> None:
        row = FailureRow(
            kind=FailureKind.WRONG_RESULT,
            phase=Phase.UNKNOWN,
            message=message,
            source="check",
            time_s=self._record.now_s(),
        )
        self._record.observe(row, 0.0)


def _answer(reply: Reply) -> Answer:
    return Answer(tuple(reply.answer_tokens), tuple(reply.logprobs))


def _keep(answers: list[Answer], reply: Reply) -> None:
    answers.append(_answer(reply))

"""Holds a canary's answer against those from before the load, allowing for the server's noise.

Only the log-probability of each chosen token is compared. It is the largest of its position, so
noise moves it only a little, even where that flips a near tie. After such a flip the two answers
continue different texts, and the comparison ends.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

# The tolerance is this many times the noise that was measured, and at least the floor, in nats.
_NOISE_FACTOR, _FLOOR = 4.0, 0.005
# One answer is wrong by itself if it is this many tolerances away, and at least this many nats.
# In BF16, many answers can be the same to the bit before one logit rounds the other way.
_FAR_FACTOR, _FAR_FLOOR = 10.0, 0.5
# At least this share of the answers to other prompts must be told apart from a prompt's own.
_LEAST_POWER = 0.5

# A DP rank, or None where requests cannot be pinned, and the index of a prompt.
Canary = tuple[int | None, int]


@dataclass(frozen=True)
class Answer:
    tokens: tuple[int | str, ...]
    logprobs: tuple[float, ...]

    def distance(self, other: "Answer") -> float:
        """The largest difference, up to and including the first token in which they part."""
        if len({*map(len, (self.tokens, self.logprobs, other.tokens, other.logprobs))}) > 1:
            return math.inf
        worst = 0.0
        for ours, theirs, one, another in zip(
            self.tokens, other.tokens, self.logprobs, other.logprobs, strict=True
        ):
            difference = abs(one - another)
            worst = max(worst, math.inf if math.isnan(difference) else difference)
            if ours != theirs:
                # No tie can unseat a token that has more than half of the probability.
                return max(worst, max(one, another) - math.log(0.5))
        return worst


class Judgement(Enum):
    RIGHT = auto()
    # Beyond the tolerance. It is wrong if it comes again, and else the check cannot tell.
    OFF = auto()
    WRONG = auto()


class Reference:
    """The server's own answers before the load, given alone and in company."""

    def __init__(self, answers: Mapping[Canary, Sequence[Answer]]) -> None:
        self._answers = answers
        self._spreads = {
            canary: max(one.distance(other) for one, other in itertools.combinations(own, 2))
            for canary, own in answers.items()
        }
        self.noise = max(filter(math.isfinite, self._spreads.values()), default=0.0)
        self.tolerance = _tolerance(self.noise)

    def distance(self, canary: Canary, answer: Answer) -> float:
        return min(answer.distance(known) for known in self._answers[canary])

    def judge(self, canary: Canary, answer: Answer) -> Judgement:
        distance = self.distance(canary, answer)
        if distance <= self.tolerance:
            return Judgement.RIGHT
        is_far = distance > max(_FAR_FLOOR, _FAR_FACTOR * self.tolerance)
        return Judgement.WRONG if is_far else Judgement.OFF

    @cached_property
    def can_tell(self) -> bool:
        """The answer to another prompt stands in for a wrong one."""
        first_rank = next(iter(self._answers))[0]
        canaries = [canary for canary in self._answers if canary[0] == first_rank]
        told = [
            self.judge(canary, answer) is not Judgement.RIGHT
            for canary, other in itertools.permutations(canaries, 2)
            for answer in self._answers[other]
        ]
        return sum(told) >= _LEAST_POWER * len(told)

    @cached_property
    def noisy_rank(self) -> int | None:
        """A DP rank most of whose answers waver by more than the other ranks' noise allows."""
        by_rank: dict[int | None, list[float]] = {}
        for (dp_rank, _), spread in self._spreads.items():
            by_rank.setdefault(dp_rank, []).append(spread)
        *others, noisiest = sorted(by_rank, key=lambda rank: statistics.median_low(by_rank[rank]))
        allowed = _tolerance(max((max(by_rank[rank]) for rank in others), default=math.inf))
        return noisiest if statistics.median_low(by_rank[noisiest]) > allowed else None

    @cached_property
    def flaw(self) -> str | None:
        """What was wrong with the answers from the start."""
        for dp_rank, prompt in self._answers:
            if not math.isfinite(self._spreads[dp_rank, prompt]):
                who = "the server" if dp_rank is None else f"DP rank {dp_rank}"
                return f"{who} gave log-probabilities that are missing or no numbers"
        first_rank = next(iter(self._answers))[0]
        wrong: dict[int | None, list[bool]] = {}
        for (dp_rank, prompt), answers in self._answers.items():
            judgements = {self.judge((first_rank, prompt), answer) for answer in answers}
            wrong.setdefault(dp_rank, []).append(judgements == {Judgement.WRONG})
        for dp_rank in (rank for rank, own in wrong.items() if 2 * sum(own) > len(own)):
            return f"DP ranks {first_rank} and {dp_rank} gave different answers to the same prompts"
        return None


def _tolerance(noise: float) -> float:
    return max(_FLOOR, _NOISE_FACTOR * noise)

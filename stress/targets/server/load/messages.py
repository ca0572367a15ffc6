"""What the driver and the load process tell each other. Times are seconds since the run began."""

from dataclasses import dataclass, field

from stress.kinds import Ending


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
    headers: dict[str, str]
    # When the run began, on this host's monotonic clock.
    origin_ns: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Order:
    """One request, to be sent at `due_s` whatever the earlier ones are doing."""

    id: int
    due_s: float
    body: bytes
    headers: dict[str, str]
    output_tokens: int
    cancel_after: int | None = None
    # Whether the reply carries its tokens and their log-probabilities.
    keeps_answer: bool = False


@dataclass(frozen=True)
class Abandon:
    """Forget the requests that are not yet due, and close the open ones with this ending."""

    ending: Ending


@dataclass(kw_only=True, slots=True)
class Reply:
    id: int
    ending: Ending = Ending.UNSENT
    message: str | None = None
    status: int | None = None
    sent_s: float | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None
    end_s: float = 0.0
    tokens: int = 0
    longest_gap_s: float | None = None
    answer_tokens: list[int | str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class HealthCheck:
    time_s: float
    # None if no answer came.
    status: int | None
    latency_s: float


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What the server says of itself, once it answers."""

    model: str
    version: str | None
    # Both engines give their own names here.
    owner: str | None


@dataclass(kw_only=True)
class Update:
    replies: list[Reply] = field(default_factory=list)
    health: list[HealthCheck] = field(default_factory=list)
    # The requests that have been sent, and those that have had their first token, since the last.
    sent: list[int] = field(default_factory=list)
    answering: list[int] = field(default_factory=list)
    # For how long requests have been open and none has had a token.
    waited_s: float = 0.0
    # When that wait began. Unlike it, this holds on after its requests have failed.
    unserved_since_s: float | None = None
    identity: Identity | None = None
    # Until then, why it is not ready, and the HTTP status of that.
    problem: str | None = None
    problem_status: int | None = None

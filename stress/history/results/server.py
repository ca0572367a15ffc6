"""The `server` part of a run's result."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012

from stress.history.results.base import ResultModel


class ServerLatency(ResultModel):
    """Over the load's completed requests. A p99 needs at least 100 of them."""

    first_token_us: float
    first_token_p99_us: float | None = None
    # Of each request's mean gap between tokens.
    token_gap_us: float | None = None
    token_gap_p99_us: float | None = None


class CanaryTotals(ResultModel):
    checked: int
    wrong: int
    # Beyond the tolerance once, and right when asked again.
    unclear: int
    # In nats: the most that two answers to one prompt differed before the load.
    noise: float
    tolerance: float


class Coping(ResultModel):
    """How the server bore its failure."""

    # For how long it was watched after it stopped serving, which bounds the next figure.
    watched_s: float
    health_wrong_s: float
    hung_requests: int
    # Requests that failed under HTTP 200.
    silent_failures: int
    # For each node, if its command ended by itself.
    exit_codes: list[int | None]
    # The processes and shared-memory files that then stayed behind. epstress has removed them.
    leftovers: list[str]
    # From the end of the faults until every DP rank answered rightly. None if it never did.
    recovery_s: float | None


class ServerResult(ResultModel):
    engine: str
    version: str | None = None
    url: str | None = None
    model: str | None = None
    # Whether epstress started it, and whether that was for an earlier trial.
    started: bool
    reused: bool = False
    plugin: bool = False
    ready_s: float | None = None
    # None if canaries could not be pinned to ranks.
    dp_size: int | None = None
    # The load's requests, by how they ended.
    requests: dict[str, int] = {}
    latency: ServerLatency | None = None
    # How late the load's requests were sent, at the 99th percentile.
    send_lag_p99_s: float | None = None
    canaries: CanaryTotals | None = None
    coping: Coping | None = None
    # From the last progress until the culprit was known.
    named_after_s: float | None = None

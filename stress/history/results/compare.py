"""The result of `compare`."""

from stress.history.results.base import CommandResult, ResultModel, StoredSignature, WhatRan


class ComparedSide(WhatRan):
    path: str
    # A campaign's type, `run`, or `folder` for a plain folder of runs.
    type: str
    runs: int
    # The runs whose scenario the other side ran too.
    paired_runs: int


class FailureCount(ResultModel):
    count: int
    runs: int


class FailureChange(ResultModel):
    title: str
    signature: StoredSignature
    # new, worse, untried, spread, reworded, known, not_retried or fixed.
    change: str
    base: FailureCount
    new: FailureCount
    # Whether the counts alone rule out luck. A rare failure can stay away by chance.
    significant: bool
    # A run that shows it, and what that run said.
    path: str
    message: str
    base_message: str | None


class BothMeans(ResultModel):
    base: float
    new: float


class BothCounts(ResultModel):
    base: int
    new: int


class ScenarioChange(ResultModel):
    scenario: str
    # 0.1 means that NEW takes 10% longer.
    change: float


class TimeChange(ScenarioChange):
    metric: str
    # In microseconds.
    base: float
    new: float


class JudgedTime(TimeChange):
    """One time of one scenario, or of a pool of scenarios that each have few runs."""

    # slower, faster, same, unclear or noisy.
    judgement: str
    interval: list[float]
    # Of a pool: the scenario that slowed most, which alone proves nothing.
    worst: ScenarioChange | None
    runs: BothCounts
    in_turns: bool
    gb_per_s: BothMeans | None


class SlowScenario(TimeChange):
    """A scenario that slowed far more than the rest, in too few runs to be sure."""

    path: str


class LimitCheck(ResultModel):
    # `floor` or `ceiling`.
    kind: str
    metric: str
    limit: float
    # These are of the worst scenario, and None if no run measured the metric.
    value: float | None
    met: bool | None
    path: str | None
    said: str


class SetupDifference(ResultModel):
    # versions, libraries, scenario, hardware or env.
    section: str
    key: str
    base: list[str]
    new: list[str]


class CompareResult(CommandResult):
    type: str
    base: ComparedSide
    new: ComparedSide
    # How many scenarios both sides ran.
    scenarios: int
    regressions: list[str]
    doubts: list[str]
    failures: list[FailureChange]
    speed: list[JudgedTime]
    # The same for the 99th percentiles.
    tails: list[JudgedTime]
    slow_scenarios: list[SlowScenario]
    limits: list[LimitCheck]
    differences: list[SetupDifference]
    threshold: float
    confidence: float
    ignored: list[str]

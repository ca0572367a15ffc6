"""The results of `run --repeat`, `sweep` and `shrink`."""

from typing import Any

from pydantic import Field

from stress.history.results.base import FolderResult, ResultModel, StoredSignature, WhatRan


class Figure(ResultModel):
    value: float
    # The low and high bound. A single run gives none.
    interval: list[float] | None


class SeriesRun(ResultModel):
    path: str
    verdict: str
    outcome: str
    signature: StoredSignature | None
    injected: bool = False
    step: int | None
    dispatches: int
    seed: int


class SeriesFinding(ResultModel):
    """The runs that failed with one signature."""

    signature: StoredSignature
    title: str
    count: int
    expected: bool
    injected: bool = False
    # The folder of the first of them.
    first_trial: str
    replay: str


class SeriesResult(WhatRan, FolderResult):
    """The fields that all three have."""

    type: str
    name: str
    finished: bool
    # None if the release that stored it did not say.
    injected: bool | None = None
    trials: int
    runs: list[SeriesRun]
    labels: dict[str, str]
    started_at: str
    duration_s: float
    epstress_version: str


class RepeatResult(SeriesResult):
    # The number of runs that were asked for.
    repeat: int
    # The failure of the run that was replayed.
    looked_for: StoredSignature | None
    reproduced: int
    # The runs that gave a result.
    counted: int
    rate: Figure | None
    dispatches: int
    failures_per_million: Figure | None
    confidence: float
    findings: list[SeriesFinding]
    # By metric, such as `dispatch_us`.
    speed: dict[str, Figure]


class EffectLevel(ResultModel):
    """The runs that had one value of an option."""

    value: str
    runs: int
    # Only if the metric is `failures`.
    failed: int = 0
    # Failures per million dispatches, or the time in microseconds.
    figure: float


class OptionEffect(ResultModel):
    """Whether an option changes a metric."""

    # None stands for the arms as wholes, for an effect that only a combination has.
    key: str | None
    metric: str
    p: float
    significant: bool
    # The worst comes first.
    levels: list[EffectLevel]


class ArmResult(ResultModel):
    settings: dict[str, str]
    runs: int
    failed: int
    rate: Figure | None
    dispatches: int
    failures_per_million: Figure | None
    speed: dict[str, Figure]
    findings: list[SeriesFinding]


class SweepResult(SeriesResult):
    # The number of runs of each arm that were asked for.
    repeat: int
    confidence: float
    distinguishable: bool
    # The keys that change how often it fails.
    causes: list[str]
    effects: list[OptionEffect]
    arms: list[ArmResult]
    findings: list[SeriesFinding]


class ScenarioSize(ResultModel):
    nodes: int
    # None for a server whose scenario leaves that to its command.
    ranks: int | None
    # None if the workload has a duration instead.
    steps: int | None
    # A server has `requests` instead, and its `tokens` are those of the longest prompt.
    layers: int | None
    tokens: int
    faults: int
    requests: int | None = None


class SettingChange(ResultModel):
    key: str
    before: Any = Field(validation_alias="from", serialization_alias="from")
    after: Any = Field(validation_alias="to", serialization_alias="to")


class ShrinkResult(SeriesResult):
    # The folder of the run that was shrunk.
    source: str
    looked_for: StoredSignature
    # The file of the smallest scenario.
    scenario: str
    replay: str
    before: ScenarioSize
    after: ScenarioSize
    flaky: bool
    # These four are of the smallest scenario's runs.
    reproduced: int
    counted: int
    rate: Figure | None
    example: str | None
    did_not_matter: list[SettingChange]
    needed: list[str]

"""The result of `soak`."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012

from stress.history.results.base import FolderResult, ResultModel, StoredVerdict, WhatRan


class SoakFinding(ResultModel):
    """The trials that went wrong in one way."""

    signature: str
    kind: str
    phase: str | None
    mismatch: str | None
    injected: bool = False
    count: int
    # These are run ids. Only the first few are listed.
    first_trial: str
    trials: list[str]
    # How many came right after a trial with a lethal fault.
    after_lethal: int
    message: str
    hosts: list[str]
    # The values that all of its trials had.
    common: dict[str, str]
    path: str
    replay: str
    # None if it was never a run's first cause, which is what `shrink` needs.
    shrink: str | None


class CoveredValue(ResultModel):
    axis: str
    value: str
    trials: int
    failed: int
    skipped: bool


class SoakCoverage(ResultModel):
    met: bool
    missed: list[str]
    values_tried: int
    values_possible: int
    pairs_tried: int
    pairs_possible: int
    table: list[CoveredValue]


class DriftResult(ResultModel):
    """How one resource of one process or node changed over the soak."""

    metric: str
    of: str
    unit: str
    # `flat`, `drifted` or `not_judged`.
    state: str
    first: float | None
    last: float | None
    samples: int
    # Why it was not judged.
    why: str | None
    # Each point is the seconds into the soak, and the value.
    series: list[list[float]]


class InconclusiveTrial(ResultModel):
    trial: str
    reason: str


class LongestLife(ResultModel):
    """The trial whose ranks made the most calls. Each of them made this many, with one buffer."""

    trial: str
    # Each is followed by a combine.
    dispatches: int
    duration_s: float


class BaselineResult(ResultModel):
    """The comparison with `--baseline`. If it could be made, it has all of `compare`'s fields."""

    verdict: StoredVerdict
    reason: str
    regressions: list[str] = []


class SoakResult(WhatRan, FolderResult):
    type: str
    name: str
    outcome: str
    finished: bool
    # Why it is not finished.
    cut_short: str | None
    backends: list[str]
    nodes: int
    ranks: int
    versions: dict[str, str] = {}
    host_trials: dict[str, int]
    host_swaps: int
    trials: int
    # The number of trials with each outcome.
    counts: dict[str, int]
    dispatches: int
    # None if no trial made a call that was counted.
    longest_life: LongestLife | None = None
    findings: list[SoakFinding]
    injected: bool = False
    coverage: SoakCoverage
    drift: list[DriftResult]
    inconclusive: list[InconclusiveTrial]
    # Why an earlier driver may have had a finding that it could not store.
    unstored: list[str] = []
    baseline: BaselineResult | None
    baseline_path: str | None
    seed: int
    labels: dict[str, str]
    started_at: str
    duration_s: float
    budget_s: float | None
    max_trials: int | None
    resumes: int
    replay: str
    resume: str
    epstress_version: str

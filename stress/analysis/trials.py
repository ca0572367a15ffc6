"""A run as one sample of a campaign, and the totals and rates of many such samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stress.analysis.signature import Signature, signature_of
from stress.analysis.statistics import Estimate, count_interval, proportion_interval
from stress.analysis.wording import counted
from stress.history.results.base import WhatRan
from stress.history.results.run import RunResult
from stress.history.results.series import Figure, SeriesFinding, SeriesRun
from stress.kinds import Outcome, Phase, Verdict
from stress.scenario.schema import Scenario

# Each is in microseconds: a run's mean over ranks of the median call, and its mean step.
# The last two are a server's, and are medians over its requests.
TIMES = ("dispatch_us", "combine_us", "step_us", "first_token_us", "token_gap_us")
# A run's 99th percentile call. Only a comparison reads these, from the `phases` table.
CALL_TAILS = ("dispatch_p99_us", "combine_p99_us")
TAILS = (*CALL_TAILS, "first_token_p99_us", "token_gap_p99_us")
# The same of the experts, which are epstress's own code, so it shows how busy the hosts were.
HOST_TAIL = "experts_p99_us"
RATES = ("dispatch_gb_per_s", "combine_gb_per_s")
CONFIDENCE = 0.95
_MILLION = 1e6


@dataclass(frozen=True, kw_only=True)
class Trial:
    path: str
    verdict: str
    outcome: str
    reason: str = ""
    signature: Signature | None = None
    # Whether a fault can have caused the failure that has that signature.
    injected: bool = False
    # The failure's message, and its step, which is None before the first step.
    message: str = ""
    step: int | None = None
    in_warm_up: bool = False
    on_server: bool = False
    # The ranks that were blamed, that sent a wrong row or that saw the failure.
    involved: tuple[int, ...] = ()
    # The dispatches made in steps, up to and including the one that failed.
    dispatches: int = 0
    # Of `TIMES` and `RATES`. Empty unless the run passed clean, on GPUs of its own.
    speed: Mapping[str, float] = field(default_factory=dict)
    seed: int = 0
    backend: str = ""
    transport: str = ""
    # The host of each node.
    hosts: tuple[str, ...] = ()
    gpus: int = 0
    shared_gpus: bool = False
    # ISO 8601 in UTC, which sorts as text.
    started_at: str = ""
    duration_s: float = 0.0
    replay: str = ""

    @classmethod
    def of(cls, result: RunResult, scenario: Scenario) -> "Trial":
        failure, layers = result.failure, scenario.model.layers
        rounds = result.steps_completed * layers
        if failure is not None and result.server is None:
            rounds = (failure.step or 0) * layers + (failure.layer or 0) + 1
        return cls(
            path=result.path,
            verdict=result.verdict.value,
            outcome=result.outcome,
            reason=result.reason,
            signature=signature_of(result),
            injected=result.injected and result.wrong_data is None,
            message=failure.message if failure else "",
            step=failure.step if failure else None,
            in_warm_up=failure is not None and failure.phase == Phase.WARMUP,
            on_server=result.server is not None,
            involved=_involved(result),
            dispatches=rounds * scenario.workload.microbatches,
            speed=_speed(result),
            seed=result.seed,
            backend=result.backend,
            transport=result.transport,
            hosts=tuple(node.host for node in result.placement),
            gpus=result.gpus,
            shared_gpus=result.shared_gpus,
            started_at=result.started_at,
            duration_s=result.duration_s,
            replay=result.replay,
        )

    @property
    def counts(self) -> bool:
        """Whether it gave a result. A run that was stopped might still have failed."""
        return self.signature is not None or self.verdict != Verdict.INCONCLUSIVE

    def shows(self, signature: Signature) -> bool:
        """Whether it has that failure. In an old signature, `warmup` matches any call in it."""
        if self.signature is None:
            return False
        if self.in_warm_up and signature.phase == Phase.WARMUP:
            return self.signature.may_be(
                replace(signature, phase=self.signature.phase, mismatch=self.signature.mismatch)
            )
        return self.signature.may_be(signature)

    def __str__(self) -> str:
        if self.signature is not None:
            when = ", before step 0" if self.step is None else f", step {self.step}"
            return f"{self.signature}{when * (not self.on_server)}{', injected' * self.injected}"
        return "clean" if self.verdict == Verdict.PASS else f"{self.verdict}, {self.reason}"

    def stored(self) -> SeriesRun:
        return SeriesRun(
            path=self.path,
            verdict=self.verdict,
            outcome=self.outcome,
            signature=self.signature.stored() if self.signature else None,
            injected=self.injected,
            step=self.step,
            dispatches=self.dispatches,
            seed=self.seed,
        )


def _involved(result: RunResult) -> tuple[int, ...]:
    if result.failure is None:
        return ()
    blamed = result.culprit.ranks if result.culprit else []
    named = (*blamed, result.failure.sender, result.failure.rank)
    return tuple(rank for rank in named if rank is not None)


def _speed(result: RunResult) -> dict[str, float]:
    speed = result.speed
    is_sound = result.verdict is Verdict.PASS and result.outcome == Outcome.CLEAN
    if is_sound and result.server is not None and result.server.latency is not None:
        return {key: value for key, value in result.server.latency if value}
    if not is_sound or speed is None or speed.shared_gpu or not speed.steps_per_s:
        return {}
    figures = {**dict(speed), "step_us": _MILLION / speed.steps_per_s}
    return {key: figures[key] for key in TIMES + RATES if 0 < (figures.get(key) or 0) < math.inf}


def what_ran(trials: Sequence[Trial]) -> WhatRan:
    """Every result names its back end, its transport, and its real hosts and GPUs."""
    ran = [trial for trial in trials if trial.outcome != Outcome.NOT_STARTED]
    # A short run may send too little to tell.
    transports = sorted({trial.transport for trial in ran} - {"none", "unknown"})
    return WhatRan(
        backend=", ".join(dict.fromkeys(trial.backend for trial in ran)) or None,
        transport=", ".join(transports) or (ran[0].transport if ran else None),
        hosts=len({host for trial in ran for host in trial.hosts}),
        gpus=max((trial.gpus for trial in ran), default=0),
        shared_gpus=any(trial.shared_gpus for trial in ran),
    )


def versions_of(epstress: str | None, ranks: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A run's versions, from its `ranks` table. If the ranks disagree, all are named."""
    found = {} if epstress is None else {"epstress": {str(epstress)}}
    for row in ranks:
        for name, version in row["versions"] or ():
            found.setdefault(name, set()).add(version)
    return {name: " and ".join(sorted(versions)) for name, versions in found.items()}


def verdict_of(trials: Sequence[Trial], cut_short: str | None) -> tuple[Verdict, str | None]:
    """The worst verdict of the runs, and any doubt that the counts alone would not show."""
    doubtful = [trial for trial in trials if trial.verdict == Verdict.INCONCLUSIVE]
    failed = [trial for trial in trials if trial.verdict == Verdict.FAIL]
    doubt = cut_short
    if doubtful and doubt is None:
        doubt = f"{counted(len(doubtful), 'run')} inconclusive: {doubtful[0].reason}"
    if unmet := [trial for trial in failed if trial.signature is None]:
        said = f"{counted(len(unmet), 'run')} failed otherwise: {unmet[0].reason}"
        doubt = f"{said}; {doubt}" if doubt else said
    return Verdict.FAIL if failed else Verdict.INCONCLUSIVE if doubt else Verdict.PASS, doubt


def findings_of(trials: Sequence[Trial]) -> list[SeriesFinding]:
    """The failures by signature, the commonest first."""
    groups: dict[Signature, list[Trial]] = {}
    for trial in trials:
        if trial.signature is not None:
            groups.setdefault(trial.signature, []).append(trial)
    return [
        SeriesFinding(
            signature=signature.stored(),
            title=str(signature),
            count=len(group),
            expected=all(trial.verdict != Verdict.FAIL for trial in group),
            injected=all(trial.injected for trial in group),
            first_trial=group[0].path,
            replay=group[0].replay,
        )
        for signature, group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def share(hits: int, runs: int) -> Figure | None:
    """A fraction of the runs, with its interval."""
    return _figure(hits / runs, proportion_interval(hits, runs, CONFIDENCE)) if runs else None


def per_million(failures: int, trials: Sequence[Trial]) -> Figure | None:
    """Failures in a million dispatches, as if each dispatch ran the same risk."""
    dispatches = sum(trial.dispatches for trial in trials)
    if not dispatches:
        return None
    low, high = (min(1.0, count / dispatches) for count in count_interval(failures, CONFIDENCE))
    return _figure(failures / dispatches * _MILLION, (low * _MILLION, high * _MILLION))


def speed_of(trials: Sequence[Trial]) -> dict[str, Figure]:
    """The mean of each metric that was measured. A single run gives no interval."""
    figures = {}
    for key in TIMES + RATES:
        values = [trial.speed[key] for trial in trials if key in trial.speed]
        if len(values) > 1:
            mean = Estimate.of(values)
            figures[key] = _figure(mean.value, mean.interval((1 - CONFIDENCE) / 2))
        elif values:
            figures[key] = _figure(values[0], None)
    return figures


def _figure(value: float, interval: tuple[float, float] | None) -> Figure:
    return Figure(value=value, interval=None if interval is None else list(interval))

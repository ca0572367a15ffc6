"""Running totals of a soak, in constant memory."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stress.analysis.drift import MIN_SAMPLES, Metric, TimeSeries, Trend, growth, trend_of
from stress.campaign.soak.coverage import Tried, coverage
from stress.campaign.soak.ledger import (
    THE_DRIVER,
    THE_REFERENCE_TRIAL,
    Entry,
    Problem,
    TrialOutcome,
)
from stress.campaign.soak.space import PlannedTrial, Space
from stress.history.results.base import WhatRan
from stress.history.results.soak import (
    DriftResult,
    InconclusiveTrial,
    LongestLife,
    SoakCoverage,
    SoakFinding,
)

REFERENCE, DRAWN, LONG_LIFE = "reference", "drawn", "long_life"
_DRAWS_FOR_A_REFERENCE = 8
_MAX_LISTED = 10
_NO_LATENCY = "a busy host, a shared GPU or a failed trial gives none"


@dataclass
class _Finding:
    first: Problem
    # The values that all of its trials had.
    common: dict[str, str]
    trials: list[str] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    count: int = 0
    after_lethal: int = 0
    # Whether it has also come where no fault can have caused it.
    came_by_itself: bool = False
    # The first trial in which it was the first cause.
    shrinkable: str | None = None


@dataclass
class _Watched:
    metric: Metric
    of: str
    epoch: str
    series: TimeSeries = field(default_factory=TimeSeries)
    last_trial: str = ""


class Tally:
    def __init__(self, space: Space) -> None:
        self._space = space
        self.trials = 0
        self.last: Entry | None = None
        self.counts = Counter[str]({result.value: 0 for result in TrialOutcome})
        self.dispatches = 0
        self.longest_life: LongestLife | None = None
        # The trial of `soak.long_life`, once it has been counted.
        self.long_life: Entry | None = None
        self.host_trials = Counter[str]()
        self.backends: set[str] = set()
        # What the first trial that started ran on.
        self.ran: WhatRan | None = None
        self.warnings: list[str] = []
        self._warned: set[str] = set()
        self.swaps = 0
        self.versions: dict[str, str] = {}
        # How the versions changed, as they do if a soak is resumed on another image.
        self.mixed: str | None = None
        self.inconclusive: list[InconclusiveTrial] = []
        self.covered = Tried()
        self._failed = Tried()
        self._drawn = Tried()
        self._draws = self._draws_since_reference = 0
        self._drew_lethal = False
        self._hosts: tuple[str, ...] = ()
        self._findings: dict[str, _Finding] = {}
        # The findings that an earlier driver could not store. Their trials are run again.
        self._unstored: dict[str, _Finding] = {}
        self._watched: dict[tuple[str, str], _Watched] = {}
        # For each metric, the worst of the series whose process is gone.
        self._ended: dict[Metric, _Watched] = {}

    @property
    def follows_lethal(self) -> bool:
        return self.last is not None and self.last.lethal and self.last.started

    def next_trial(self) -> PlannedTrial:
        """After a lost node or a trial that did not start, the reference shows whether any can."""
        due = self._draws_since_reference >= _DRAWS_FOR_A_REFERENCE
        if self.last is None or not self.last.started or self.last.lost_a_node or due:
            return self._space.reference
        return self._space.draw(self._draws, self._drawn, healthy=self._drew_lethal)

    def add(self, entry: Entry) -> None:
        self.trials += 1
        self.counts[entry.result.value] += 1
        self.dispatches += entry.dispatches
        if entry.dispatches > (self.longest_life.dispatches if self.longest_life else 0):
            self.longest_life = LongestLife(
                trial=entry.run_id, dispatches=entry.dispatches, duration_s=entry.duration_s
            )
        if entry.role == LONG_LIFE:
            self.long_life = entry
        if entry.role == DRAWN:
            self._drawn.add(entry.cell, entry.hollow)
            self._draws, self._drew_lethal = self._draws + 1, entry.lethal
        self._draws_since_reference = (self._draws_since_reference + 1) * (entry.role == DRAWN)
        if entry.result is TrialOutcome.INCONCLUSIVE:
            self.inconclusive.append(InconclusiveTrial(trial=entry.run_id, reason=entry.reason))
            del self.inconclusive[_MAX_LISTED:]
        elif entry.started:
            self.covered.add(entry.cell, entry.hollow)
            self._failed.add(entry.cell if entry.problems else {}, entry.hollow)
        if entry.started:
            self._place(entry)
        for signature in dict.fromkeys(problem.signature for problem in entry.problems):
            self._find(entry, [one for one in entry.problems if one.signature == signature])
        for said in entry.warnings:
            if said not in self._warned and len(self._warned) < _MAX_LISTED:
                self._warned.add(said)
                self.warnings.append(f"in trial {entry.run_id}: {said}")
        self._watch(entry)
        self.last = entry

    def add_unstored(self, entry: Entry) -> None:
        """Only its findings count, since the trial itself is run again."""
        for problem in entry.problems:
            finding = _Finding(problem, {}, [entry.run_id], set(problem.hosts), count=1)
            self._unstored.setdefault(problem.signature, finding)

    def coverage(self) -> SoakCoverage:
        space, inconclusive = self._space, self.counts[TrialOutcome.INCONCLUSIVE.value]
        return coverage(
            space.dimensions,
            space.soak.coverage,
            self.covered,
            self._failed,
            self.trials,
            inconclusive,
        )

    def findings(
        self, path: Callable[[str], str], flags: Sequence[str], with_drift: bool
    ) -> list[SoakFinding]:
        """`path` gives a trial's folder. Drift is a finding only once the soak has ended."""
        found = list(self._findings.values())
        found += [one for name, one in self._unstored.items() if name not in self._findings]
        for metric in Metric if with_drift else ():
            worst = self._worst([w for w in self._all_watched() if w.metric is metric])
            if worst is not None and (trend := self._trend(worst)) and trend.drifted:
                message = growth(metric, worst.of, trend)
                problem = Problem(signature=f"drift ({metric})", kind="drift", message=message)
                found.append(_Finding(problem, {}, [worst.last_trial], count=1))
        # An axis of which one value has been tried says nothing of a finding.
        tried = Counter(axis for axis, _ in self._drawn.values)
        return [
            SoakFinding(
                signature=one.first.signature,
                kind=one.first.kind,
                phase=one.first.phase,
                mismatch=one.first.mismatch,
                injected=one.first.injected and not one.came_by_itself,
                count=one.count,
                first_trial=one.trials[0],
                trials=list(one.trials),
                after_lethal=one.after_lethal,
                message=one.first.message,
                hosts=sorted(one.hosts),
                common={k: v for k, v in one.common.items() if one.count > 1 and tried[k] > 1},
                path=path(one.trials[0]),
                replay=shlex.join(["epstress", "run", path(one.trials[0]), *flags]),
                shrink=one.shrinkable
                and shlex.join(["epstress", "shrink", path(one.shrinkable), *flags]),
            )
            for one in found
        ]

    def drift(self) -> list[DriftResult]:
        """For each metric: the driver, and the node on which it grew most."""
        rows = []
        for metric in Metric:
            watched = [one for one in self._all_watched() if one.metric is metric]
            on_nodes = [one for one in watched if one.of not in (THE_DRIVER, THE_REFERENCE_TRIAL)]
            groups = ([one for one in watched if one not in on_nodes], on_nodes)
            worst = [*filter(None, map(self._worst, groups))]
            rows += [self._row(one) for one in worst or [_Watched(metric, "", "")]]
        return rows

    def _place(self, entry: Entry) -> None:
        self.ran = self.ran or entry.ran
        self.backends.add(entry.ran.backend or "")
        self.host_trials.update(set(entry.hosts))
        for name, version in entry.versions.items():
            if (first := self.versions.setdefault(name, version)) != version and not self.mixed:
                self.mixed = f"{name} was {first}, and in trial {entry.run_id} it is {version}"
        for node, (was, now) in enumerate(zip(self._hosts, entry.hosts, strict=False)):
            if was not in entry.hosts:
                self.swaps += 1
                said = f"from trial {entry.run_id} on, node {node} is {now}, not {was}"
                self.warnings += [said] * (self.swaps <= _MAX_LISTED)
        self._hosts = entry.hosts

    def _find(self, entry: Entry, problems: list[Problem]) -> None:
        first = problems[0]
        finding = self._findings.setdefault(first.signature, _Finding(first, dict(entry.cell)))
        finding.count += 1
        finding.came_by_itself |= not first.injected
        finding.after_lethal += self.follows_lethal
        finding.trials = [*finding.trials, entry.run_id][:_MAX_LISTED]
        finding.hosts.update(host for problem in problems for host in problem.hosts)
        finding.common = {k: v for k, v in finding.common.items() if entry.cell.get(k) == v}
        if first.is_the_cause:
            finding.shrinkable = finding.shrinkable or entry.run_id

    def _watch(self, entry: Entry) -> None:
        for sample in entry.samples:
            metric, key = Metric(sample.metric), (sample.metric, sample.of)
            if key in self._watched and self._watched[key].epoch != sample.epoch:
                ended = [self._watched.pop(key), *filter(None, [self._ended.get(metric)])]
                self._ended[metric] = self._worst(ended) or ended[0]
            watched = self._watched.setdefault(key, _Watched(metric, sample.of, sample.epoch))
            watched.series.add(entry.elapsed_s, sample.value)
            watched.last_trial = entry.run_id

    def _all_watched(self) -> list[_Watched]:
        return [*self._watched.values(), *self._ended.values()]

    def _trend(self, watched: _Watched) -> Trend | None:
        limit = getattr(self._space.soak.drift, watched.metric.value)
        return trend_of(watched.series, watched.metric, limit)

    def _worst(self, watched: list[_Watched]) -> _Watched | None:
        def badness(one: _Watched) -> tuple[int, float]:
            trend = self._trend(one)
            return (
                (1 + trend.drifted, trend.last - trend.first) if trend else (0, one.series.samples)
            )

        return max(watched, key=badness, default=None)

    def _row(self, watched: _Watched) -> DriftResult:
        trend, samples = self._trend(watched), watched.series.samples
        why = f"{samples} of the {MIN_SAMPLES} samples needed"
        why += f"; {_NO_LATENCY}" * (watched.metric is Metric.LATENCY)
        return DriftResult(
            metric=watched.metric.value,
            of=watched.of,
            unit=watched.metric.unit,
            state="not_judged" if trend is None else "drifted" if trend.drifted else "flat",
            first=trend.first if trend else None,
            last=trend.last if trend else None,
            samples=samples,
            why=None if trend else why,
            series=[list(point) for point in watched.series.points],
        )

"""`sweep`: runs the arms in shuffled rounds, and says which options make a difference."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

from stress.analysis.effects import FAILURES, effects_of
from stress.analysis.trials import (
    CONFIDENCE,
    Trial,
    findings_of,
    per_million,
    share,
    speed_of,
    verdict_of,
)
from stress.analysis.wording import counted
from stress.campaign.series import CutShort, RunSeries, Session
from stress.campaign.sweep.arms import Arm
from stress.history.results.series import ArmResult, OptionEffect, SweepResult
from stress.runner.folder import UNFINISHED
from stress.scenario.schema import Scenario

_SEEDS = 2**63


def sweep(arms: Sequence[Arm], rounds: int, session: Session) -> SweepResult:
    """Run every arm `rounds` times."""
    return _Sweep(arms, rounds, session).run()


class _Sweep:
    def __init__(self, arms: Sequence[Arm], rounds: int, session: Session) -> None:
        self._arms, self._rounds = arms, rounds
        self._embedded = session.cluster.embedded
        self._series = RunSeries("sweep", [arm.scenario for arm in arms], session)
        # The arm of each run that has been started.
        self._order: list[int] = []
        # Where the first run of each number of nodes took place.
        self._hosts: dict[int, tuple[str, ...]] = {}

    def run(self) -> SweepResult:
        self._save(UNFINISHED)
        try:
            for trial in self._series.run_all(self._runs()):
                self._note_hosts(trial)
                self._save(UNFINISHED)
        except CutShort as why:
            return self._save(str(why))
        return self._save(None)

    def _runs(self) -> Iterator[tuple[Scenario, str, dict[str, str]]]:
        """Shuffled, so that neither a drifting cluster nor a place in the turn favours an arm."""
        shuffler, arms = random.Random(self._arms[0].scenario.seed), self._arms
        for round_ in range(self._rounds):
            for index in shuffler.sample(range(len(arms)), len(arms)):
                self._order.append(index)
                arm, note = arms[index], f"round {round_ + 1} of {self._rounds}"
                yield self._scenario(arm, round_), f"{note}, {arm}", {"arm": str(arm)}

    def _scenario(self, arm: Arm, round_: int) -> Scenario:
        """The arms of one round share a seed, and all runs use the hosts of the first run."""
        scenario, topology = arm.scenario, arm.scenario.topology
        changes: dict[str, Any] = {}
        if "seed" not in arm.settings:
            changes["seed"] = (scenario.seed + round_) % _SEEDS
        hosts = list(dict.fromkeys(self._hosts.get(topology.nodes, ())))
        is_free = topology.hosts is None and not (self._embedded or self._varies_the_place)
        if is_free and len(hosts) == (1 if topology.colocate else topology.nodes):
            changes["topology"] = topology.model_copy(update={"hosts": hosts})
        return scenario.model_copy(update=changes)

    @property
    def _varies_the_place(self) -> bool:
        places = ("topology.hosts", "topology.labels", "topology.colocate")
        return any(key == "topology" or key.startswith(places) for key in self._arms[0].settings)

    def _note_hosts(self, trial: Trial) -> None:
        first = self._hosts.setdefault(len(trial.hosts), trial.hosts)
        if first != trial.hosts and not self._varies_the_place:
            self._series.warn("the runs were not all on the same hosts, which may be what differs")

    def _save(self, cut_short: str | None) -> SweepResult:
        started = zip(self._order, self._series.trials, strict=False)
        runs = sorted(((at, one) for at, one in started if one.counts), key=lambda run: run[0])
        # Test only at the end. A test that is repeated after every run would pass by chance.
        is_final = cut_short != UNFINISHED
        samples = [(self._arms[index].settings, trial) for index, trial in runs]
        effects = effects_of(samples) if is_final else []
        found = _found(effects)
        verdict, doubt = verdict_of(self._series.trials, cut_short)
        said = _conclusion(found, [trial for _, trial in runs]) if is_final and runs else None
        injected = sum(trial.injected for _, trial in runs)
        basis = f"the failure was injected in {counted(injected, 'run')}" if injected else None
        result = SweepResult(
            **self._series.shared_fields(),
            verdict=verdict,
            reason="; ".join(filter(None, (said, basis, doubt))),
            finished=cut_short is None,
            injected=any(trial.injected for trial in self._series.trials),
            repeat=self._rounds,
            confidence=CONFIDENCE,
            distinguishable=bool(found),
            causes=[e.key for e in found if e.metric == FAILURES and e.key is not None],
            effects=effects,
            arms=[
                _tally(arm, [trial for at, trial in runs if at == index])
                for index, arm in enumerate(self._arms)
            ],
            findings=findings_of(self._series.trials),
        )
        return self._series.save(result)


def _found(effects: list[OptionEffect]) -> list[OptionEffect]:
    """The significant effects. One of whole arms is kept only if no single option explains it."""
    found = [effect for effect in effects if effect.significant]
    explained = {effect.metric for effect in found if effect.key is not None}
    return [e for e in found if e.key is not None or e.metric not in explained]


def _conclusion(found: list[OptionEffect], trials: list[Trial]) -> str:
    failed = sum(trial.signature is not None for trial in trials)
    runs = counted(len(trials), "run")
    tally = f"{failed} of {runs} failed" if failed else f"none of {runs} failed"
    if not found:
        return f"the arms cannot be told apart, by failures or by speed ({tally})"
    parts = [_in_words(effect) for effect in found if effect.metric == FAILURES]
    parts = parts or [f"the arms cannot be told apart by failures ({tally})"]
    # One time for each option is enough for a headline.
    timed = {effect.key: effect for effect in reversed(found) if effect.metric != FAILURES}
    return "; ".join([*parts, *map(_in_words, timed.values())])


def _in_words(effect: OptionEffect) -> str:
    worst, best = effect.levels[0], effect.levels[-1]
    name = worst.value if effect.key is None else f"{effect.key}={worst.value}"
    if effect.metric != FAILURES:
        time, ratio = effect.metric.removesuffix("_us"), worst.figure / best.figure
        return f"{time} time is {ratio - 1:.0%} longer with {name} than with {best.value}"
    how = "more" if worst.failed * best.runs > best.failed * worst.runs else "sooner"
    return (
        f"{name} fails {how}: {worst.failed} of {worst.runs} runs, against "
        f"{best.failed} of {best.runs} with {best.value}"
    )


def _tally(arm: Arm, trials: list[Trial]) -> ArmResult:
    failed = sum(trial.signature is not None for trial in trials)
    return ArmResult(
        settings=arm.settings,
        runs=len(trials),
        failed=failed,
        rate=share(failed, len(trials)),
        dispatches=sum(trial.dispatches for trial in trials),
        failures_per_million=per_million(failed, trials),
        speed=speed_of(trials),
        findings=findings_of(trials),
    )

"""Which of a sweep's options make a difference, to failures or to a time."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stress.analysis.statistics import holm, logrank_scores, shuffled_p
from stress.analysis.trials import CONFIDENCE, TIMES, Trial, per_million, speed_of
from stress.history.results.series import EffectLevel, OptionEffect

FAILURES = "failures"
# A trial, and its arm's value for each varied key.
Sample = tuple[Mapping[str, str], Trial]


@dataclass(frozen=True)
class _Question:
    # None: the arms as wholes, for an effect that only a combination has.
    key: str | None
    metric: str
    samples: Sequence[Sample]

    def level(self, settings: Mapping[str, str]) -> str:
        if self.key is not None:
            return settings[self.key]
        return ", ".join(f"{key}={value}" for key, value in settings.items())

    def block(self, settings: Mapping[str, str]) -> Hashable:
        """An option is judged only among runs that agree in all the others."""
        return self.key and tuple(value for key, value in settings.items() if key != self.key)

    def can_be_asked(self) -> bool:
        cells = {(self.block(settings), self.level(settings)) for settings, _ in self.samples}
        return len(cells) > len({block for block, _ in cells})

    def p_value(self) -> float:
        settings, trials = zip(*self.samples, strict=True)
        blocks = [self.block(one) for one in settings]
        if self.metric == FAILURES:
            values = _failure_scores(trials, blocks)
        else:
            values = [math.log(trial.speed[self.metric]) for trial in trials]
        return shuffled_p(values, [self.level(one) for one in settings], blocks)

    def levels(self) -> list[EffectLevel]:
        """The worst first."""
        groups: dict[str, list[Trial]] = {}
        for settings, trial in self.samples:
            groups.setdefault(self.level(settings), []).append(trial)
        levels = [self._tally(value, trials) for value, trials in groups.items()]
        return sorted(levels, key=lambda level: -level.figure)

    def _tally(self, value: str, trials: list[Trial]) -> EffectLevel:
        runs = len(trials)
        if self.metric != FAILURES:
            return EffectLevel(value=value, runs=runs, figure=speed_of(trials)[self.metric].value)
        failed = sum(trial.signature is not None for trial in trials)
        rate = per_million(failed, trials)
        return EffectLevel(value=value, runs=runs, failed=failed, figure=rate.value if rate else 0)


def effects_of(samples: Sequence[Sample]) -> list[OptionEffect]:
    """One entry for each key and metric. `CONFIDENCE` holds for all of them at once."""
    questions = [question for question in _questions(samples) if question.can_be_asked()]
    p_values = holm([question.p_value() for question in questions])
    return [
        OptionEffect(
            key=question.key,
            metric=question.metric,
            p=p,
            significant=p < 1 - CONFIDENCE,
            levels=question.levels(),
        )
        for question, p in zip(questions, p_values, strict=True)
    ]


def _questions(samples: Sequence[Sample]) -> Iterator[_Question]:
    keys: list[str | None] = list(samples[0][0]) if samples else []
    if len(keys) > 1:
        keys.append(None)
    if any(trial.signature is not None for _, trial in samples):
        yield from (_Question(key, FAILURES, samples) for key in keys)
    for metric in TIMES:
        timed = [(settings, trial) for settings, trial in samples if metric in trial.speed]
        yield from (_Question(key, metric, timed) for key in keys)


def _failure_scores(trials: Sequence[Trial], blocks: Sequence[Hashable]) -> list[float]:
    members: dict[Hashable, list[int]] = {}
    for index, block in enumerate(blocks):
        members.setdefault(block, []).append(index)
    scores = [0.0] * len(trials)
    for indices in members.values():
        lengths = [trials[index].dispatches for index in indices]
        failed = [trials[index].signature is not None for index in indices]
        for index, score in zip(indices, logrank_scores(lengths, failed), strict=True):
            scores[index] = float(score)
    return scores

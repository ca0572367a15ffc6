"""`compare`: whether a new build fails in new ways, or is slower, than its base."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from stress.analysis.comparison_failures import DOUBTS, REGRESSIONS, failure_changes
from stress.analysis.comparison_outliers import slow_scenarios
from stress.analysis.comparison_speed import (
    MIN_RUNS,
    TAIL_FACTOR,
    Pairing,
    speed_changes,
    tail_changes,
    unjudged,
)
from stress.analysis.percentiles import MIN_CALLS
from stress.analysis.trials import TAILS, what_ran
from stress.analysis.wording import counted
from stress.campaign.compare.differences import TIMING_HARDWARE, differences, mixed_builds
from stress.campaign.compare.limits import Limit, check_limits
from stress.campaign.compare.sides import (
    READERS,
    SETUP,
    ComparedRun,
    Pair,
    Side,
    failures_of,
    in_other_setups,
    pair_up,
    read_side,
    work_of,
)
from stress.campaign.compare.tails import with_tails
from stress.campaign.settings import differing, is_under
from stress.errors import BadInput, suggest
from stress.history.reader import Folder
from stress.history.records import FORMAT
from stress.history.results.compare import ComparedSide, CompareResult, FailureChange, TimeChange
from stress.kinds import Verdict

_HARDWARE = "hardware"
_MAX_NAMED = 4


@dataclass(frozen=True, kw_only=True)
class Rules:
    threshold: float = 0.1
    confidence: float = 0.99
    # Keys of the scenario that differ on purpose, or `hardware`.
    ignored: tuple[str, ...] = ()
    failures_only: bool = False
    limits: tuple[Limit, ...] = ()


def compare(base: Folder, new: Folder, rules: Rules | None = None) -> CompareResult:
    """Each is a run, a campaign or a folder of runs. Raises `BadInput` if one cannot be read."""
    return _Comparison(read_side("BASE", base), read_side("NEW", new), rules or Rules()).result()


class _Comparison:
    def __init__(self, base: Side, new: Side, rules: Rules) -> None:
        _refuse_unknown_keys(rules.ignored, [*base.runs, *new.runs])
        self._base, self._new, self._rules = base, new, rules
        self._pairs = pairs = pair_up(base, new, rules.ignored)
        self._runs = sum(len(pair.base) for pair in pairs), sum(len(pair.new) for pair in pairs)
        self._shared = len({run.identity for run in base.runs} & {run.identity for run in new.runs})
        self._failures = failure_changes(
            list(failures_of(base, [pair.base for pair in pairs], base)),
            list(failures_of(new, [pair.new for pair in pairs], base)),
            self._runs,
            rules.confidence,
        )
        firsts = [Pair(base.runs[:1], new.runs[:1])] if base.runs and new.runs else []
        self._differences = differences(pairs or firsts)
        self._other_hardware = self._differing(_HARDWARE, TIMING_HARDWARE)
        self._timed = [] if rules.failures_only or self._other_hardware else _pairings(pairs)
        self._speed = speed_changes(self._timed, rules.threshold, rules.confidence)
        self._tails = tail_changes(self._timed, rules.threshold, rules.confidence)
        self._outliers = slow_scenarios(self._timed, rules.threshold, rules.confidence)
        self._limits = check_limits(rules.limits, new.runs)

    def result(self) -> CompareResult:
        regressions, doubts = list(self._regressions()), list(self._doubts())
        verdict = Verdict.FAIL if regressions else Verdict.INCONCLUSIVE if doubts else Verdict.PASS
        return CompareResult(
            format=FORMAT,
            type="compare",
            verdict=verdict,
            reason="; ".join(regressions[:_MAX_NAMED] or doubts[:1]) or self._all_clear(),
            base=_about(self._base, self._runs[0]),
            new=_about(self._new, self._runs[1]),
            scenarios=len(self._pairs),
            regressions=regressions,
            doubts=doubts,
            failures=self._failures,
            speed=self._speed,
            tails=self._tails,
            slow_scenarios=self._outliers,
            limits=self._limits,
            differences=self._differences,
            threshold=self._rules.threshold,
            confidence=self._rules.confidence,
            ignored=list(self._rules.ignored),
            warnings=list(self._warnings()),
        )

    def _regressions(self) -> Iterator[str]:
        for failure in self._changed(*REGRESSIONS):
            how = "new failure" if failure.change == "new" else "more often"
            yield f"{how}: {failure.title}"
        for change in (*self._speed, *self._tails):
            if change.judgement == "slower":
                yield f"{_time(change)} is {change.change:.0%} slower in {change.scenario}"
        yield from (limit.said for limit in self._limits if limit.met is False)

    def _doubts(self) -> Iterator[str]:
        yield from self._new.gaps
        if not self._pairs:
            yield self._why_nothing_pairs()
            return
        yield from self._damage()
        yield from self._mixtures()
        if not any(run.trial.verdict == Verdict.PASS for p in self._pairs for run in p.new):
            yield "no run of NEW passed, so a known failure may hide a new one"
        for failure in self._changed(*DOUBTS):
            if failure.change == "reworded":
                yield f"NEW has {failure.title} in other words than BASE: {failure.message}"
                continue
            where = "did not run" if failure.change == "untried" else "ran without it"
            yield f"NEW has {failure.title} in a scenario that BASE {where}"
        if self._differing("scenario", ["backend"]):
            yield "the back ends differ. If that is the change under test: --ignore backend"
        # A soak gets as far as its time allows.
        left = len(self._base.runs) - self._runs[0]
        if left and (self._new.type != "soak" or 2 * self._runs[0] < len(self._base.runs)):
            yield f"NEW did not repeat {left} of BASE's {len(self._base.runs)} runs"
        if not self._rules.failures_only:
            yield from self._speed_doubts()
        yield from (limit.said for limit in self._limits if limit.met is None)

    def _damage(self) -> Iterator[str]:
        """A damaged part is a doubt, because its rows may be the ones that differ."""
        for side in (self._base, self._new):
            if damage := side.folder.damage:
                yield f"{side.label} has {counted(len(damage), 'damaged part')}: {damage[0]}"

    def _mixtures(self) -> Iterator[str]:
        """Doubts about a side that holds runs of the other build, which would hide a change."""
        base, new, rules = self._base, self._new, self._rules
        # One set of runs may be held against floors and ceilings alone.
        if self._shared and not (rules.limits and self._shared == len(base.runs) == len(new.runs)):
            yield f"BASE and NEW have {counted(self._shared, 'run')} in common"
        advice = "Give each build an empty folder"
        for side, groups in (
            (base, [pair.base for pair in self._pairs]),
            (new, [pair.new for pair in self._pairs]),
        ):
            # A campaign's runs are one job's.
            mixtures = map(mixed_builds, groups if side.type == "folder" else [])
            if mixed := next(filter(None, mixtures), None):
                yield f"{side.label} holds more than one build: {mixed}. {advice}"
        paired = [run for pair in self._pairs for run in pair.new]
        if new.type == "folder" and (left := in_other_setups(new, paired, rules.ignored)):
            yield (
                f"NEW also holds {counted(len(left), 'run')} in a set-up that BASE lacks, "
                f"such as {left[0].folder.name}. {advice}"
            )

    def _speed_doubts(self) -> Iterator[str]:
        for change in (*self._speed, *self._tails):
            if change.judgement == "unclear":
                low, high = change.interval
                yield (
                    f"{_time(change)} is too noisy to judge in {change.scenario}: "
                    f"{change.change:+.0%}, from {low:+.0%} to {high:+.0%}. Add runs"
                    f"{'' if change.in_turns or change.worst else ', the builds in turns'}"
                )
        if not self._speed or self._new.type != "soak":
            # A soak runs most scenarios once, and some of them must do for all.
            yield from self._why_unjudged()
        for one in self._outliers[:_MAX_NAMED]:
            yield (
                f"{one.scenario} slowed far more than the rest: {_time(one)} had "
                f"{one.change:+.0%}, in too few runs to be sure. In each build: epstress run "
                f"{shlex.quote(one.path)} --repeat {MIN_RUNS}"
            )

    def _why_unjudged(self) -> Iterator[str]:
        left = [self._pairs[at] for at in unjudged(self._timed)] if self._timed else self._pairs
        clean = [(_clean(pair.base), _clean(pair.new)) for pair in left]
        clean = [(base, new) for base, new in clean if base and new]
        if not clean:
            return
        if self._other_hardware:
            why = f"the hardware differs ({', '.join(self._other_hardware)}). Use --ignore hardware"
        elif any(run.trial.shared_gpus for base, new in clean for run in (*base, *new)):
            why = "ranks shared a GPU. Give each its own"
        else:
            base_runs, new_runs = max(((len(base), len(new)) for base, new in clean), key=min)
            why = (
                f"that takes {MIN_RUNS} clean runs a side, and BASE has {base_runs} and NEW "
                f"{new_runs}. Use run --repeat {MIN_RUNS}"
            )
        some = f" in {counted(len(clean), 'scenario')}" if self._speed else ""
        yield f"speed was not judged{some}: {why}, or compare --failures-only"

    def _why_nothing_pairs(self) -> str:
        base, new = self._base, self._new
        if empty := [side for side in (base, new) if not side.runs]:
            return next(iter(empty[0].gaps), f"{empty[0].label} has no run with a result")
        by_seed = base.type == new.type == "soak"
        works = (work_of(side.runs[0], self._rules.ignored, by_seed) for side in (base, new))
        keys = differing(*works)
        if not keys:
            return f"no scenario was run by both with the same {', '.join(SETUP)}"
        named = ", ".join(keys[:_MAX_NAMED]) + (" and more" if len(keys) > _MAX_NAMED else "")
        advice = "Soak both with one campaign and seed" if by_seed else "--ignore KEY allows one"
        return f"no scenario was run by both: they differ in {named}. {advice}"

    def _all_clear(self) -> str:
        said = f"no new failure in {counted(self._runs[1], 'run')}"
        if self._speed:
            worst = max(change.interval[1] for change in self._speed)
            said += (
                f", and no slowdown over {self._rules.threshold:.0%} shown (at most {worst:+.0%})"
            )
            if pooled := [change.worst for change in self._speed if change.worst]:
                most = max(pooled, key=lambda one: one.change)
                said += (
                    f" on average; the worst single scenario, {most.scenario}, "
                    f"had {most.change:+.0%}"
                )
            said += self._about_tails()
        elif self._rules.failures_only:
            said += "; speed was not compared"
        else:
            said += "; speed was not compared, as no scenario ran clean on both sides"
        for change, noun in (("fixed", "gone"), ("known", "still there")):
            if count := len(self._changed(change)):
                said += f"; {counted(count, 'failure')} {noun}"
        return said

    def _about_tails(self) -> str:
        too_few = f"too few calls (it takes {MIN_CALLS} a rank in each of {MIN_RUNS} runs a side)"
        if not self._tails:
            return f"; p99 was not judged: {too_few}"
        worst = max(change.interval[1] for change in self._tails)
        if any(change.judgement == "noisy" for change in self._tails):
            said = f"; p99 was too noisy to judge (at most {worst:+.0%})"
        else:
            limit = TAIL_FACTOR * self._rules.threshold
            said = f"; no rise of p99 over {limit:.0%} shown (at most {worst:+.0%})"
        if left := set(unjudged(self._timed, TAILS)) - set(unjudged(self._timed)):
            said += f"; p99 was not judged in {counted(len(left), 'scenario')}: {too_few}"
        return said

    def _warnings(self) -> Iterator[str]:
        yield from self._base.gaps
        yield from (*self._base.folder.damage[:_MAX_NAMED], *self._new.folder.damage[:_MAX_NAMED])
        if self._shared:
            yield f"BASE and NEW have {counted(self._shared, 'run')} in common"
        for side in (side for side in (self._base, self._new) if side.copies):
            yield f"{side.copies} of {side.label}'s folders repeat a run, and were left out"
        if self._pairs and (left := len(self._new.runs) - self._runs[1]):
            yield f"{left} of NEW's {len(self._new.runs)} runs have no counterpart in BASE"

    def _changed(self, *changes: str) -> list[FailureChange]:
        return [failure for failure in self._failures if failure.change in changes]

    def _differing(self, section: str, keys: Sequence[str]) -> list[str]:
        """The keys whose values differ between the sides, and that `--ignore` does not allow."""
        return [
            one.key
            for one in self._differences
            if one.section == section and one.key in keys and one.base and one.new
            if not {section, one.key} & set(self._rules.ignored)
        ]


def _refuse_unknown_keys(keys: Sequence[str], runs: Sequence[ComparedRun]) -> None:
    known = {_HARDWARE, *SETUP, *(key for run in runs for key in run.settings)}
    for key in keys:
        if runs and not any(is_under(one, [key]) for one in known):
            sections = {one.partition(".")[0] for one in known}
            hint = suggest(key, known if "." in key else sections)
            raise BadInput(f"--ignore {key!r:.60}: neither side's scenario has that key. {hint}")


def _pairings(pairs: Sequence[Pair]) -> list[Pairing]:
    names = [str(pair.new[0].settings["name"]) for pair in pairs]
    alike = {name for name, count in Counter(names).items() if count > 1}
    runs = [run for pair in pairs for run in (*pair.base, *pair.new)]
    with ThreadPoolExecutor(READERS) as threads:
        trials = dict(zip(map(id, runs), threads.map(with_tails, runs), strict=True))
    return [
        Pairing(
            name=f"{name} ({pair.new[0].folder.name})" if name in alike else name,
            backend=pair.new[0].trial.backend,
            has_faults=bool(pair.base[0].settings["faults"] and pair.new[0].settings["faults"]),
            traits=[f"{key} = {value}" for key, value in pair.new[0].settings.items()],
            base=[trials[id(run)] for run in pair.base],
            new=[trials[id(run)] for run in pair.new],
        )
        for name, pair in zip(names, pairs, strict=True)
    ]


def _clean(runs: Sequence[ComparedRun]) -> list[ComparedRun]:
    return [run for run in runs if run.trial.verdict == Verdict.PASS and not run.trial.signature]


def _time(change: TimeChange) -> str:
    name = change.metric.removesuffix("_us").replace("_", " ")
    return {"step": "a step", "first token": "the first token"}.get(name, name)


def _about(side: Side, paired: int) -> ComparedSide:
    return ComparedSide(
        **dict(what_ran([run.trial for run in side.runs])),
        path=side.folder.location,
        type=side.type,
        runs=len(side.runs),
        paired_runs=paired,
    )

"""`run --repeat`: the same run many times, and how often its failure came."""

from stress.analysis.signature import Signature, signature_of
from stress.analysis.trials import (
    CONFIDENCE,
    Trial,
    findings_of,
    per_million,
    share,
    speed_of,
    verdict_of,
)
from stress.analysis.wording import NOTHING_LEARNT, counted
from stress.campaign.series import CutShort, RunSeries, Session
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.history.results.outline import ResultOutline
from stress.history.results.run import RunResult
from stress.history.results.series import RepeatResult
from stress.kinds import Verdict
from stress.runner.folder import UNFINISHED
from stress.scenario.schema import Scenario


def repeat(
    scenario: Scenario, times: int, session: Session, wanted: Signature | None = None
) -> RepeatResult:
    """Run the scenario `times` times. `wanted` is the failure of the run being replayed."""
    series = RunSeries("repeat", [scenario], session)
    runs = ((scenario, f"run {number + 1} of {times}", dict[str, str]()) for number in range(times))
    _save(series, scenario, times, wanted, UNFINISHED)
    try:
        for _ in series.run_all(runs):
            _save(series, scenario, times, wanted, UNFINISHED)
    except CutShort as why:
        return _save(series, scenario, times, wanted, str(why))
    return _save(series, scenario, times, wanted, None)


def failure_in(source: str) -> Signature | None:
    """The failure of the run in `source`, or the one that a repeat or shrink there looked for."""
    try:
        folder = Folder.open(source)
        outline = folder.result(ResultOutline)
        if outline.looked_for is not None:
            return Signature.from_stored(outline.looked_for)
        return None if outline.type else signature_of(folder.result(RunResult))
    except BadInput:
        # A replay needs only the scenario.
        return None


def _save(
    series: RunSeries,
    scenario: Scenario,
    times: int,
    wanted: Signature | None,
    cut_short: str | None,
) -> RepeatResult:
    trials = [trial for trial in series.trials if trial.counts]
    chased = [trial for trial in trials if _is_chased(trial, scenario, wanted)]
    real = [trial for trial in chased if not trial.injected]
    # Where the failure also came by itself, those runs are the ones that tell how often it does.
    only_injected = bool(chased) and not real
    hits = len(real or chased)
    others = sum(trial.signature is not None for trial in trials) - len(chased)
    verdict, doubt = verdict_of(series.trials, cut_short)
    rate = share(hits, len(trials))
    parts = []
    if only_injected:
        parts.append(f"injected {hits} of {len(trials)}: {NOTHING_LEARNT}")
    elif rate is not None and rate.interval is not None:
        low, high = rate.interval
        bounds = f"{CONFIDENCE:.0%} interval {_percent(low)} to {_percent(high)}"
        parts.append(f"reproduced {hits} of {len(trials)} ({bounds})")
    if len(chased) > hits:
        parts.append(f"injected in {counted(len(chased) - hits, 'more run')}")
    if others:
        parts.append(f"{counted(others, 'run')} had another failure")
    result = RepeatResult(
        **series.shared_fields(),
        verdict=verdict,
        reason="; ".join(filter(None, (*parts, doubt))),
        finished=cut_short is None,
        repeat=times,
        looked_for=wanted.stored() if wanted else None,
        injected=only_injected if chased else any(trial.injected for trial in trials),
        reproduced=hits,
        counted=len(trials),
        rate=rate,
        dispatches=sum(trial.dispatches for trial in trials),
        failures_per_million=None if only_injected else per_million(hits, trials),
        confidence=CONFIDENCE,
        findings=findings_of(trials),
        speed=speed_of(trials),
    )
    return series.save(result)


def _is_chased(trial: Trial, scenario: Scenario, wanted: Signature | None) -> bool:
    """Whether the run had the failure that is being looked for, and not an unrelated one."""
    if trial.signature is None:
        return False
    if wanted is not None:
        return trial.shows(wanted)
    if scenario.hunt:
        return trial.signature.kind in scenario.hunt
    return not scenario.expect.a_failure or trial.verdict != Verdict.FAIL


def _percent(fraction: float) -> str:
    """Never rounded to 0% or 100% unless it is that."""
    distance = min(fraction, 1 - fraction)
    return (
        f"{fraction:.{0 if not distance or distance >= 0.02 else 1 if distance >= 0.002 else 4}%}"
    )

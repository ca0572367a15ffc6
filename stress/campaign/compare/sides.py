"""Reads the runs of each side of a comparison, and pairs them by scenario."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from stress.analysis.comparison_failures import SeenFailure
from stress.analysis.signature import Signature
from stress.analysis.trials import Trial
from stress.campaign.settings import Data, frozen, is_under, settings_of
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.history.results.outline import ResultOutline
from stress.history.results.run import RunResult
from stress.history.writer import VERDICT_NAME
from stress.kinds import FailureKind, Verdict
from stress.scenario.document import decode
from stress.scenario.loading import RESOLVED_NAME, parse_scenario

# These say nothing of what ran.
REMARKS = ("name", "description", "reproduction")
# How a build is set up and where it runs, which is what a release changes. The rest is the work.
SETUP = ("backend", "backend_options", "server", "env")
_PLACE = ("topology.hosts", "topology.labels", "topology.data_interface")
_JUDGING = ("deadlines", "require", "hunt")
# An object store answers slowly, and a soak has thousands of trials.
READERS = 16
_UNMET = Signature("unmet_expectation")


@dataclass(frozen=True)
class ComparedRun:
    folder: Folder
    trial: Trial
    settings: Data
    version: str | None
    # Equal for a run and its copy, and for no other two runs.
    identity: tuple[Any, ...]


@dataclass
class Side:
    label: str
    folder: Folder
    # A campaign's type, `run`, or `folder` for runs that merely lie together.
    type: str
    outline: ResultOutline
    runs: list[ComparedRun] = field(default_factory=list)
    # Why some of its runs could not be used.
    gaps: list[str] = field(default_factory=list)
    # How many folders were left out of `runs` because they are copies.
    copies: int = 0


@dataclass(frozen=True)
class Pair:
    base: list[ComparedRun]
    new: list[ComparedRun]


def read_side(label: str, folder: Folder) -> Side:
    """Raises `BadInput` if it holds no run that can be read."""
    if folder.read(VERDICT_NAME) is not None or not (members := folder.children()):
        return _read_members(label, folder, [])
    if len(members) == 1:
        side = _read_members(label, members[0], [])
    else:
        side = _read_members(label, folder, members)
    if unread := folder.holding_runs(besides=members):
        side.gaps.append(
            f"{label} has runs that were not read, in {unread[0].location}: "
            "they lie a level too deep, or have no verdict"
        )
    return side


def _read_members(label: str, folder: Folder, members: list[Folder]) -> Side:
    if soaks := [member for member in members if _type_of(member) == "soak"]:
        # Its findings and its seeds would be lost among other runs.
        raise BadInput(f"{folder.location} holds a soak. Name one side, as in {soaks[0].location}")
    outline = ResultOutline() if members else folder.result(ResultOutline)
    side = Side(label, folder, "folder" if members else outline.type or "run", outline)
    places = [run for member in members or [folder] for run in _runs_in(member)]
    with ThreadPoolExecutor(READERS) as threads:
        read = list(threads.map(_read_run, places))
    damaged = [one for one in read if isinstance(one, str)]
    if damaged and len(damaged) == len(read):
        raise BadInput(damaged[0])
    runs = list({one.identity: one for one in read if isinstance(one, ComparedRun)}.values())
    side.copies = len(read) - len(damaged) - len(runs)
    side.runs = [run for run in runs if run.trial.counts]
    if unstored := outline.unstored:
        side.gaps.append(f"{label} is not whole: {unstored[0]}")
    if damaged:
        side.gaps.append(f"{len(damaged)} of {label}'s runs cannot be read: {damaged[0]}")
    if unwhole := next(filter(None, map(_why_not_whole, members or [folder])), None):
        side.gaps.append(f"{label} {unwhole}")
    # A soak has its own rule for how many of these it can bear.
    elif side.type != "soak" and (left := [run for run in runs if not run.trial.counts]):
        said = f"{len(left)} of {label}'s {len(runs)} runs" if len(runs) > 1 else label
        side.gaps.append(f"{said} gave no result: {left[0].trial.reason}")
    return side


def _why_not_whole(folder: Folder) -> str | None:
    if _type_of(folder) is None:
        return None
    outline = folder.result(ResultOutline)
    if not outline.finished:
        return f"did not finish ({folder.name})"
    due, there = outline.trials, len(_runs_in(folder))
    is_short = due is not None and there < due
    return f"holds {there} of the {due} runs of {folder.name}" if is_short else None


def _runs_in(folder: Folder) -> list[Folder]:
    return [folder] if _type_of(folder) is None else folder.children("trials")


def _type_of(folder: Folder) -> str | None:
    """None for a run, and for a damaged folder, which is reported when it is read as one."""
    try:
        return folder.result(ResultOutline).type
    except BadInput:
        return None


def _read_run(folder: Folder) -> ComparedRun | str:
    """The run, or why it cannot be read."""
    try:
        result, where = folder.result(RunResult), folder.child(RESOLVED_NAME).location
        data = folder.read(RESOLVED_NAME)
        if data is None:
            return f"{where} is missing"
        scenario = parse_scenario(decode(data, where), where)
        folder.check_parts()
    except BadInput as error:
        return str(error)
    # The folder may have been moved since it was written.
    result.path = folder.location
    trial = Trial.of(result, scenario)
    # A folder can be renamed, and two runs can be given one id.
    identity = (trial.started_at or trial.path, trial.duration_s, result.run_id)
    return ComparedRun(folder, trial, settings_of(scenario), result.epstress_version, identity)


def work_of(run: ComparedRun, ignored: Iterable[str], by_seed: bool) -> Data:
    """What must be equal in two runs for them to be compared."""
    left_out = [*REMARKS, *SETUP, *_PLACE, *_JUDGING, *ignored]
    # Without requests, another seed gives other rows and the same load.
    if not by_seed and not any(is_under(key, ["workload.requests"]) for key in run.settings):
        left_out.append("seed")
    return {key: value for key, value in run.settings.items() if not is_under(key, left_out)}


def pair_up(base: Side, new: Side, ignored: Sequence[str]) -> list[Pair]:
    by_seed = base.type == new.type == "soak"
    before, after = (_grouped(side, ignored, by_seed) for side in (base, new))
    return [pair for work in after if work in before for pair in _pairs(before[work], after[work])]


def in_other_setups(
    side: Side, paired: Sequence[ComparedRun], ignored: Sequence[str]
) -> list[ComparedRun]:
    """Its runs that were not paired, although the same work in another set-up was."""
    works = {frozen(work_of(run, ignored, False)) for run in paired}
    taken = {run.identity for run in paired}
    left = (run for run in side.runs if run.identity not in taken)
    return [run for run in left if frozen(work_of(run, ignored, False)) in works]


def _grouped(
    side: Side, ignored: Sequence[str], by_seed: bool
) -> dict[str, dict[str, list[ComparedRun]]]:
    """By work, and then by set-up."""
    groups: dict[str, dict[str, list[ComparedRun]]] = {}
    for run in side.runs:
        kept = [key for key in run.settings if is_under(key, SETUP) and not is_under(key, ignored)]
        setups = groups.setdefault(frozen(work_of(run, ignored, by_seed)), {})
        setups.setdefault(frozen({key: run.settings[key] for key in kept}), []).append(run)
    return groups


def _pairs(
    before: dict[str, list[ComparedRun]], after: dict[str, list[ComparedRun]]
) -> Iterator[Pair]:
    """Where a side ran the work in several set-ups, as a sweep does, only equal ones pair."""
    if len(before) == len(after) == 1:
        yield Pair(*before.values(), *after.values())
    else:
        yield from (Pair(before[setup], after[setup]) for setup in after if setup in before)


def failures_of(
    side: Side, groups: Sequence[Sequence[ComparedRun]], base: Side
) -> Iterator[SeenFailure]:
    """A side's unexpected failures. `groups` are its runs of each scenario that both ran."""
    pairings = {run.trial.path: number for number, runs in enumerate(groups) for run in runs}
    failed = (run.trial for run in base.runs if run.trial.verdict == Verdict.FAIL)
    known = dict.fromkeys(trial.signature for trial in failed)
    for trial in (run.trial for run in side.runs):
        # A soak has words of its own for a trial that fails with no failure.
        if trial.verdict == Verdict.FAIL and (trial.signature or side.type != "soak"):
            signature = trial.signature or _UNMET
            if signature not in known:
                signature = next((one for one in known if one and trial.shows(one)), signature)
            yield SeenFailure(
                title=str(signature),
                signature=signature,
                pairing=pairings.get(trial.path),
                path=trial.path,
                message=trial.message,
            )
    for finding in side.outline.findings if side.type == "soak" else ():
        # These are of the soak as a whole, such as a leak, and no trial's verdict shows them.
        if finding.kind not in set(FailureKind):
            yield SeenFailure(
                title=str(finding.signature),
                signature=Signature(finding.kind, finding.phase),
                pairing="soak" if groups else None,
                path=side.folder.location,
                count=finding.count,
                message=finding.message,
            )

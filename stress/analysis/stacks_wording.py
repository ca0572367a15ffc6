"""The sentences of a finding about stacks."""

import re
from collections import Counter
from collections.abc import Sequence

from stress.analysis.stacks_findings import Doubt, Motion, Reason
from stress.analysis.stacks_places import Activity, Place
from stress.analysis.stacks_ranks import RankRecord
from stress.analysis.wording import numbered
from stress.kinds import Phase
from stress.machine.rank_processes import Status
from stress.machine.stacks import StackProblem

_PLACES = {
    Activity.COLLECTIVE: "waiting in {call}",
    Activity.DEVICE: "waiting for the GPU in {frame}",
    Activity.WORKERS: "waiting for its workers",
    Activity.IDLE: "waiting for work",
    Activity.COMPILING: "compiling in {frame}",
    Activity.OWN_CODE: "outside any collective, in {frame}",
    Activity.STOPPED: "stopped by a signal or a debugger",
    Activity.ENDED: "no longer running",
    Activity.UNSEEN: "not seen, because py-spy gave no stack",
}
_MOTIONS = {
    Motion.MOVING: "The job is healthy as far as its stacks show: its ranks are moving.",
    Motion.IDLE: "The job is idle: every rank is waiting for work.",
    Motion.STALLED: "The job stands still, and no rank can be singled out.",
    Motion.UNKNOWN: "The stacks do not show whether the job moves, and single out no rank.",
}
_DOUBTS = {
    Doubt.NO_STACKS: "No rank's stack could be read, and no rank is stopped.",
    Doubt.NOBODY_WAITS: (
        "No rank was seen to wait for another. The job is idle, in a long step, or stuck in its "
        "own code. If it has work, watch for longer with --duration."
    ),
    Doubt.WAITS_WAKE: (
        "The waiting ranks wake now and then, but were never seen outside their collective. That "
        "fits a healthy job with a slow rank, and also a wait that polls. Watch for longer with "
        "--duration."
    ),
    Doubt.AWAITS_INPUT: (
        "One rank is in its own code, and the others wait for its broadcast. An idle server looks "
        "like this. If the job has work, see below where that rank stands."
    ),
}
# Python's own ways to wait say nothing without their caller.
_PLUMBING = re.compile(
    r"(threading|queue|socket|selectors|subprocess|(multiprocessing|concurrent|asyncio)/.*)\.py"
)


def describe(place: Place) -> str:
    inner = next((frame for frame in place.frames if frame.name == place.call), "")
    text = _PLACES[place.activity].format(call=place.call, frame=inner)
    caller = next((frame for frame in place.frames if frame.name == place.caller), None)
    if inner and not caller and _PLUMBING.fullmatch(place.frames[0].file):
        caller = next((f for f in place.frames if not _PLUMBING.fullmatch(f.file)), None)
    return f"{text}, called by {caller}" if caller else text


def _briefly(place: Place) -> str:
    if place.activity is not Activity.COLLECTIVE:
        return describe(place)
    text = f"waiting in {place.call}"
    if place.phase in (Phase.DISPATCH, Phase.COMBINE):
        return text if place.phase == place.call else f"{text} for {place.phase}"
    return text if place.caller in ("", place.call) else f"{text} (from {place.caller})"


def doubt_summary(doubt: Doubt) -> str:
    return _DOUBTS[doubt]


def summary(
    motion: Motion,
    reason: Reason | None,
    awaited: Sequence[RankRecord],
    waiters: Sequence[RankRecord],
    is_proven: bool,
) -> str:
    if not awaited:
        is_unsure = motion is Motion.STALLED and not is_proven
        return "In these dumps, no rank stands apart." if is_unsure else _MOTIONS[motion]
    who = _subject(awaited)
    if reason is Reason.SKIPPED_FORWARD and is_proven:
        return (
            f"A forward pass, such as a dummy batch, was left out on {_names(awaited)}: {who} "
            f"ending a step that {_subject(waiters)} still waiting to begin."
        )
    opening = f"{who[0].upper()}{who[1:]}" if is_proven else f"In these dumps, {who}"
    text = f"{opening} {_briefly(awaited[0].place)}"
    if waiters:
        place = Counter(record.place for record in waiters).most_common(1)[0][0]
        text += f", while {_subject([r for r in waiters if r.place == place])} {_briefly(place)}"
    return f"{text}."


def caveats(
    records: Sequence[RankRecord],
    motion: Motion,
    awaited: Sequence[RankRecord],
    earned: bool,
    is_one_job: bool,
    is_proven: bool,
) -> list[str]:
    found = []
    if not is_one_job:
        found.append(
            "Two processes have the same rank, so these are several jobs or restarts. "
            "Give `epstress snapshot` the --pid of one job's launcher."
        )
    unseen = [record for record in records if record.place.activity is Activity.UNSEEN]
    for problem in StackProblem:
        if group := [record for record in unseen if record.samples[-1].seen.problem is problem]:
            found.append(f"There is no stack of {_names(group)}. {problem.advice}")
    numbers = {record.rank for record in records if record.rank is not None}
    if missing := set(range(min(max(numbers, default=0), 1 << 16))) - numbers:
        found.append(f"No process was seen for {numbered('rank', missing)}.")
    in_kernel = {Status.UNINTERRUPTIBLE}
    if stuck := [r for r in records if {sample.seen.status for sample in r.samples} == in_kernel]:
        found.append(f"A driver or a file system holds {_names(stuck)} in the kernel.")
    if senders := [record for record in records if record.samples[-1].seen.resending]:
        found.append(f"TCP data of {_names(senders)} is not being acknowledged. Check the network.")
    if awaited and not earned:
        found.append(
            f"The others wait for {_names(awaited)}, but the cause may lie elsewhere: a stuck GPU "
            "kernel or lost data can hold up any rank."
        )
    if motion is Motion.STALLED and not awaited:
        found.append("The cause may be a rank on a host that is not here, a GPU or the network.")
    if not is_proven:
        found.append(
            "Pasted dumps cannot tell a hang from a passing moment or a slow rank, so they make "
            "nobody a suspect. `epstress snapshot` watches the job, and can tell."
        )
    return found


def _names(records: Sequence[RankRecord]) -> str:
    if any(record.rank is None for record in records):
        return records[0].process if len(records) == 1 else f"{len(records)} processes"
    return numbered("rank", (record.rank for record in records))


def _subject(records: Sequence[RankRecord]) -> str:
    return f"{_names(records)} {'is' if len(records) == 1 else 'are'}"

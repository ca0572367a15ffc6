"""What the stacks of a job's ranks show: who stands where, who is awaited, and whether it moves."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stress.analysis.stacks_findings import Doubt, Motion, Position, Reason, StackFinding
from stress.analysis.stacks_places import (
    BATCH_SYNC,
    REQUEST_LOOP,
    RUNS_A_BATCH,
    STEP_END_SYNC,
    TENSOR_PARALLEL,
    Activity,
    Place,
)
from stress.analysis.stacks_ranks import RankRecord, rank_records
from stress.analysis.stacks_text import ProcessSample
from stress.analysis.stacks_wording import caveats, describe, doubt_summary, summary
from stress.kinds import Phase
from stress.machine.rank_processes import has_replicas

_QUIET_BYTES = 2**20
_DOWN = {Activity.ENDED: Reason.ENDED, Activity.STOPPED: Reason.STOPPED}


@dataclass(frozen=True)
class _Odd:
    """The ranks that the others wait for. They are the cause only if that is `earned`."""

    records: Sequence[RankRecord]
    reason: Reason
    earned: bool = True


def diagnose_stacks(samples: Iterable[ProcessSample], known_stalled: bool = False) -> StackFinding:
    """Judge one or more samples of each process of one job.

    `known_stalled` says that a watchdog has seen no progress, which pasted dumps cannot show.
    """
    records = sorted(rank_records(samples, known_stalled), key=lambda r: (r.rank is None, r.rank))
    numbers = [record.rank for record in records if record.rank is not None]
    is_one_job = len(set(numbers)) == len(numbers)
    motion, odd = _judge(records, known_stalled) if is_one_job else (Motion.UNKNOWN, None)
    # A healthy job's slowest rank stands apart in dump after dump. Only watching tells it from a
    # hung one.
    is_down = any(record.place.activity in _DOWN for record in records)
    is_proven = known_stalled or is_down or all(record.was_watched for record in records)
    doubt = _doubt(records, motion, odd) if is_one_job and not known_stalled else None
    if doubt is Doubt.AWAITS_INPUT:
        motion, odd = Motion.UNKNOWN, None
    awaited = odd.records if odd else []
    apart = set(map(id, awaited))
    waiters = [record for record in _waiters(records) if id(record) not in apart]
    waiters = waiters if motion is Motion.STALLED else []
    phases = Counter(record.place.phase for record in waiters).most_common(1)
    places: dict[Place, list[RankRecord]] = {}
    for record in records:
        places.setdefault(record.place, []).append(record)
    reason, earned = (odd.reason, odd.earned) if odd else (None, False)
    return StackFinding(
        motion=motion,
        reason=reason,
        is_proven=is_proven,
        culprits=_numbers(awaited) if earned and is_proven else [],
        awaited=_numbers(awaited),
        waiting=_numbers(waiters),
        phase=phases[0][0] if phases else Phase.UNKNOWN,
        positions=[
            Position(
                ranks=_numbers(group),
                processes=list(dict.fromkeys(record.process for record in group)),
                activity=place.activity,
                where=describe(place),
            )
            for place, group in sorted(places.items(), key=lambda item: -len(item[1]))
        ],
        samples=max((len(record.samples) for record in records), default=0),
        summary=doubt_summary(doubt)
        if doubt
        else summary(motion, reason, awaited, waiters, is_proven),
        caveats=caveats(records, motion, awaited, earned, is_one_job, is_proven),
    )


def _doubt(records: list[RankRecord], motion: Motion, odd: _Odd | None) -> Doubt | None:
    """Why the stacks cannot tell whether the job moves, if there is a reason to give."""
    waiters = [record for record in records if record.place.is_wait]
    if odd and odd.reason is Reason.OWN_CODE and waiters:
        # Only of vLLM and SGLang is it known where they wait for work.
        leads = all(r.name.engine is None and not r.rank for r in odd.records)
        is_fed = all(record.place.call.startswith("broadcast") for record in waiters)
        return Doubt.AWAITS_INPUT if leads and is_fed else None
    if motion is not Motion.UNKNOWN or not all(record.was_watched for record in records):
        return None
    activities = {place.activity for record in records for place in record.places}
    if activities == {Activity.UNSEEN}:
        return Doubt.NO_STACKS
    if activities == {Activity.OWN_CODE}:
        return Doubt.NOBODY_WAITS
    return Doubt.WAITS_WAKE if waiters and all(r.has_woken for r in waiters) else None


def _judge(records: list[RankRecord], known_stalled: bool) -> tuple[Motion, _Odd | None]:
    for activity, reason in _DOWN.items():
        if down := [record for record in records if record.place.activity is activity]:
            # A whole job that was suspended or has ended has no rank to blame.
            is_all = len(down) == len(records) > 1
            return Motion.STALLED, None if is_all else _Odd(down, reason)
    seen = [record for record in records if record.place.activity is not Activity.UNSEEN]
    if not seen:
        return Motion.UNKNOWN, None
    if any(len(record.places) > 1 for record in seen):
        motion = _motion(seen, known_stalled)
    elif all(_is_idle(record.place) for record in seen):
        motion = Motion.IDLE
    elif known_stalled:
        motion = Motion.STALLED
    else:
        return _judge_one_sample(records)
    if motion is Motion.IDLE and len(seen) < len(records):
        return Motion.UNKNOWN, None
    return motion, _odd_ones(records) if motion is Motion.STALLED else None


def _motion(records: list[RankRecord], known_stalled: bool) -> Motion:
    places = [place for record in records for place in record.places]
    standing = [r for r in records if r.place.is_wait and not r.has_passed_a_wait]
    asleep = [record for record in standing if record.has_woken is False]
    woken = [record for record in standing if record.has_woken]
    if all(map(_is_idle, places)) and not asleep:
        return Motion.IDLE
    if any(record.has_passed_a_wait for record in records):
        # Ranks that share no collective, such as two replicas, can go different ways.
        if asleep:
            return Motion.UNKNOWN
        has_no_batch = not any(place.is_inside(RUNS_A_BATCH) for place in places)
        is_polling = has_no_batch and any(place.is_inside(REQUEST_LOOP) for place in places)
        return Motion.IDLE if is_polling else Motion.MOVING
    if asleep:
        return Motion.STALLED
    works = any(r.changes_function and r.place.activity is Activity.OWN_CODE for r in records)
    if woken or not standing:
        return Motion.MOVING if any(r.changes_function for r in records) else Motion.UNKNOWN
    # Nothing shows whether it is still the same wait. A busy job can be in a like one in every
    # sample: for its slowest rank, or for its GPUs, and then only its traffic tells.
    on_devices = all(record.place.activity is Activity.DEVICE for record in standing)
    sent_bytes = max(record.samples[-1].seen.fabric_bytes or 0 for record in records)
    may_be_busy = works or (on_devices and sent_bytes > _QUIET_BYTES)
    return Motion.UNKNOWN if may_be_busy and not known_stalled else Motion.STALLED


def _judge_one_sample(records: list[RankRecord]) -> tuple[Motion, _Odd | None]:
    """A busy job's ranks are scattered, so only a pattern that is typical of a hang counts."""
    places = Counter(record.place for record in records)
    is_sglang = any(record.name.engine == "sglang" for record in records)
    if is_sglang and all(_is_idle(place) or place.is_inside(BATCH_SYNC) for place in places):
        return Motion.UNKNOWN, None  # idle schedulers with DP-attention go round these two
    place, count = places.most_common(1)[0]
    if odd := _odd_ones(records):
        # In a healthy job, half of the ranks are often a moment behind the others.
        if 2 * count > len(records) or odd.reason in (Reason.COMPILING, Reason.SKIPPED_FORWARD):
            return Motion.STALLED, odd
        return Motion.UNKNOWN, None
    is_stalled = count == len(records) > 1 and place.activity is Activity.COLLECTIVE
    return Motion.STALLED if is_stalled else Motion.UNKNOWN, None


def _odd_ones(records: list[RankRecord]) -> _Odd | None:
    waiters = _waiters(records)
    if not waiters:
        return None
    # A replica's own collectives do not wait for the ranks of another.
    if has_replicas(r.name for r in records) or all(
        r.name.engine == "vllm" and r.place.is_inside(TENSOR_PARALLEL) for r in waiters
    ):
        groups = {record.name.dp for record in waiters}
        records = [record for record in records if record.name.dp in groups]
    unseen = [record for record in records if record.place.activity is Activity.UNSEEN]
    others = set(map(id, [*waiters, *unseen]))
    absent = [record for record in records if id(record) not in others]
    if absent:
        return _absent(absent, waiters)
    # A rank that was not seen could be the one that all of them wait for.
    numbers = _numbers(records)
    if unseen or numbers != list(range(len(numbers))):
        return None
    return _in_another_wait(records)


def _waiters(records: list[RankRecord]) -> list[RankRecord]:
    """Most ranks on one line wait there too: for their GPUs, or in a library that is not known."""
    own = [record for record in records if record.place.activity is Activity.OWN_CODE]
    lines = Counter(record.place.frames[0] for record in own)
    crowded = {id(r) for r in own if 2 * lines[r.place.frames[0]] > len(records) > 2}
    return [record for record in records if record.place.is_wait or id(record) in crowded]


def _absent(absent: list[RankRecord], waiters: list[RankRecord]) -> _Odd | None:
    """Ranks that are in no wait, while the others are."""
    # Idle ranks beside a rank that is stuck in its own code may only have finished their part.
    busy = [record for record in absent if record.place.activity is not Activity.IDLE]
    named = busy or absent
    activities = {record.place.activity for record in named}
    if len(absent) > len(waiters) or (len(activities) > 1 and not _is_one_group(named)):
        return None
    if activities == {Activity.COMPILING}:
        return _Odd(named, Reason.COMPILING)
    on_devices = all(record.place.activity is not Activity.COLLECTIVE for record in waiters)
    if not busy:
        return _Odd(named, Reason.IDLE, earned=_is_one_group(named) and not on_devices)
    if not _is_one_group(named):
        return None
    # Where GPUs are stuck, a rank can block on any line, unless its own GPU is known to be free.
    is_free = all(record.samples[-1].seen.gpu_busy is False for record in named)
    return _Odd(named, Reason.OWN_CODE, earned=is_free or not on_devices)


def _in_another_wait(records: list[RankRecord]) -> _Odd | None:
    """Every rank waits. Data that was lost can also leave one behind, so less is earned here."""
    places = Counter(record.place for record in records)
    if len(places) != 2 or any(record.name.pp for record in records):
        return None
    (common, many), (rare, few) = places.most_common()
    is_sound = not any(sample.seen.resending for r in records for sample in r.samples)
    for end, start in ((rare, common), (common, rare)):
        # A step cannot end before its peers have begun it, unless its forward pass was left out.
        is_skip = end.is_inside(STEP_END_SYNC) and start.is_inside(BATCH_SYNC)
        if is_skip and places[end] <= places[start]:
            skippers = [record for record in records if record.place == end]
            return _Odd(skippers, Reason.SKIPPED_FORWARD) if is_sound else None
    odd = [record for record in records if record.place == rare]
    if many < 2 * few or not _is_one_group(odd):
        return None
    if {rare.activity, common.activity} != {Activity.COLLECTIVE}:
        is_awaited = common.activity is Activity.COLLECTIVE
        return _Odd(odd, Reason.DEVICE, earned=False) if is_awaited else None
    may_be_behind = rare.phase in (Phase.DISPATCH, Phase.COMBINE) or not is_sound
    is_one_process = len({record.process for record in odd}) == 1
    return _Odd(odd, Reason.OTHER_COLLECTIVE, earned=is_one_process and not may_be_behind)


def _is_idle(place: Place) -> bool:
    return place.activity is Activity.IDLE or place.is_inside(REQUEST_LOOP)


def _is_one_group(records: Sequence[RankRecord]) -> bool:
    groups = {record.name.dp for record in records}
    is_one_process = len({record.process for record in records}) == 1
    return is_one_process or (len(groups) == 1 and None not in groups)


def _numbers(records: Iterable[RankRecord]) -> list[int]:
    return sorted({record.rank for record in records if record.rank is not None})

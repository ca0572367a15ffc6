"""Samples of processes, gathered into one record for each rank."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from stress.analysis.stacks_places import Activity, Place, place_of
from stress.analysis.stacks_text import ProcessSample, Seen
from stress.machine.rank_processes import RankName, Role, Status, global_ranks

# A wait that wakes this often is polling. One that wakes less often has ended and begun again.
_POLLS_PER_S = 400


@dataclass(frozen=True)
class RankRecord:
    """Where one rank was in each sample of the process that speaks for it."""

    rank: int | None
    name: RankName
    samples: tuple[ProcessSample, ...]
    places: tuple[Place, ...]

    @property
    def place(self) -> Place:
        return self.places[-1]

    @property
    def process(self) -> str:
        last = self.samples[-1]
        host = f" on {last.seen.host}" if last.seen.host else ""
        title = re.sub(r"^/\S*/", "", last.title)
        return f"{title[:60]} (pid {last.pid}{host})"

    @property
    def was_watched(self) -> bool:
        """Whether it has several samples with notes. A pasted dump has no time and no state."""
        return sum(sample.seen != Seen() for sample in self.samples) > 1

    @property
    def has_passed_a_wait(self) -> bool:
        """Whether it was seen to enter or leave a wait for other ranks, or to take up work."""
        telling = (Activity.COLLECTIVE, Activity.WORKERS)
        if any(place.activity in telling for place in self.places):
            # A wait that polls moves about in its innermost frames, so these do not count.
            return len({(place, _outer_frames(place)) for place in self.places}) > 1
        activities = {place.activity for place in self.places}
        return len(activities - {Activity.COMPILING}) > 1 and Activity.COMPILING not in activities

    @property
    def changes_function(self) -> bool:
        return len(set(self.places)) > 1

    @property
    def has_woken(self) -> bool | None:
        """Whether its collective ended between samples. Each layer's has the same stack."""
        first, last = self.samples[0].seen, self.samples[-1].seen
        if first.wakeups is None or last.wakeups is None or not last.at_s:
            return None
        if self.place.activity is not Activity.COLLECTIVE:
            return None
        wakeups = last.wakeups - first.wakeups
        return wakeups > 0 if wakeups < _POLLS_PER_S * last.at_s else None


def rank_records(samples: Iterable[ProcessSample], last_only: bool) -> list[RankRecord]:
    """Processes that are no rank are left out, unless none is known to be one."""
    by_process: dict[tuple[object, ...], list[ProcessSample]] = {}
    for sample in samples:
        key = (sample.seen.host, sample.pid, sample.title, sample.seen.rank)
        group = by_process.setdefault(key, [])
        # Dumps in a log may be hours apart, so only the last tells of the stall that ended it.
        if last_only and sample.seen.at_s is None:
            group.clear()
        group.append(sample)
    processes = [group for group in by_process.values() if group[0].name]
    processes = processes or list(by_process.values())
    names = [group[0].name or RankName() for group in processes]
    workers: list[RankRecord] = []
    cores: list[RankRecord] = []
    for name, ranks, group in zip(names, global_ranks(names), processes, strict=True):
        record = RankRecord(ranks[0] if ranks else None, name, tuple(group), _places(group))
        (workers if name.role is Role.WORKER else cores).append(record)
    if not workers:
        return cores
    by_group = {core.name.dp: core for core in cores}
    if len(by_group) < len(cores):
        return workers
    busy = {worker.name.dp for worker in workers if worker.place.activity is not Activity.IDLE}
    return [_with_core(worker, by_group.get(worker.name.dp), busy) for worker in workers]


def _with_core(worker: RankRecord, core: RankRecord | None, busy: set[int | None]) -> RankRecord:
    """Workers with nothing to do wait for their engine core, so its place is theirs.

    `busy` holds the DP groups in which some worker is not idle.
    """
    if core is None or worker.place.activity in (Activity.STOPPED, Activity.ENDED):
        return worker
    match core.place.activity:
        case Activity.STOPPED | Activity.ENDED:
            speaks = True
        case Activity.UNSEEN:
            speaks = False
        case Activity.WORKERS:
            # If it waits for workers that all wait for it, the job is not idle but deadlocked.
            speaks = not busy and not worker.has_passed_a_wait
        case _:
            speaks = worker.name.dp not in busy and not worker.has_passed_a_wait
    return replace(worker, samples=core.samples, places=core.places) if speaks else worker


def _places(samples: list[ProcessSample]) -> tuple[Place, ...]:
    places = [place_of(sample) for sample in samples]
    places = [place for place in places if place.activity is not Activity.UNSEEN]
    statuses = [sample.seen.status for sample in samples]
    if statuses[-1] in (Status.ZOMBIE, Status.GONE):
        return (Place(Activity.ENDED),)
    # A profiler or a debugger stops a process for a moment, so one sample of several is not enough.
    if set(statuses[-3:]) == {Status.STOPPED}:
        return (Place(Activity.STOPPED, frames=places[-1].frames if places else ()),)
    is_fixed = len(set(places)) == 1 and places[0].activity is Activity.OWN_CODE
    # Any line can block on a GPU that is stuck, such as `.item()` or a launch.
    if is_fixed and all(sample.seen.gpu_busy for sample in samples):
        return tuple(replace(place, activity=Activity.DEVICE) for place in places)
    return tuple(places) or (Place(Activity.UNSEEN),)


def _outer_frames(place: Place) -> tuple[object, ...]:
    names = [frame.name for frame in place.frames]
    start = names.index(place.caller) if place.caller in names else len(names)
    return place.frames[start:]

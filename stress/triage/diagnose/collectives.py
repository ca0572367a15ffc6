"""Compares the NCCL watchdog lines of all ranks, to find the rank that holds up a collective."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from stress.triage.decode.ep_timeouts import MAX_RANKS
from stress.triage.decode.evidence import LogEvidence, WatchdogLine
from stress.triage.diagnose.excerpts import doubt_about_silence
from stress.triage.diagnose.findings import Suspect, listed
from stress.triage.diagnose.separate_jobs import WaitReport, why_separate

_ABSENT = re.compile(r"Ranks? ((?:\d{1,4}, ){0,64}\d{1,4}) failed to pass monitoredBarrier")
_NOT_GLOBAL = (
    "NCCL's `[Rank N]` counts within a process group, and these lines do not show that the group "
    "is the whole job, so they name no suspect. Add the launch command or the `[rankN]:` prefixes."
)
_PAIRWISE = ("SEND", "RECV", "RECVANYSOURCE")
# Sizes differ between ranks by design in these.
_RAGGED = re.compile(r"alltoall|coalesced|^gather|^scatter")


def why_separate_jobs(evidence: LogEvidence) -> str | None:
    """A sentence that says why the watchdog lines seem to come from several jobs, or None."""
    stuck = (line for line in evidence.collectives.values() if line.sequence is not None)
    reports = [WaitReport(line.rank, line.sequence, line.file) for line in stuck if line.is_global]
    return why_separate(reports, evidence.job.ranks_per_node)


def compare_watchdogs(evidence: LogEvidence) -> tuple[list[Suspect], list[str], list[str]]:
    """Returns suspects, notes and caveats."""
    caveats: list[str] = []
    suspects: list[Suspect] = []
    notes: list[str] = []
    lines = list(evidence.collectives.values())
    for group, members in _groups(lines).items():
        # Point-to-point calls are numbered for each pair, and differ by design.
        stuck = [m for m in members if m.sequence is not None and m.operation not in _PAIRWISE]
        if not stuck:
            continue
        found, doubt = list(_never_entered(members, stuck)), None
        if not found:
            found = list(_disagreeing(stuck, notes, certain=group[0] is not None))
            alike = len({(member.sequence, member.operation) for member in stuck}) == 1
            # A rank that is behind has timed out too, so it may be waiting for a silent one.
            some_behind = found and len({member.sequence for member in stuck}) > 1
            if some_behind or (alike and not found):
                silent, doubt = _silent(members, stuck, lines, evidence)
                found[:0] = silent
        if all(member.is_global for member in members) or _is_the_world(
            group[0], members, evidence
        ):
            suspects += [] if doubt else found
            caveats += [doubt] if doubt else []
            continue
        caveats.append(_NOT_GLOBAL)
        if found and not doubt:
            ranks = listed("rank", (suspect.ranks[0] for suspect in found))
            name = f"Process group {group[0]}" if group[0] else "An unnamed process group"
            notes.append(f"{name} waits for its {ranks}, counted within it.")
    for event in evidence.events.values():
        if absent := _ABSENT.search(event.message):
            notes.append(f"Gloo's barrier missed rank {absent[1]}, counted within its group.")
    return suspects, list(dict.fromkeys(notes))[:5], list(dict.fromkeys(caveats))[:5]


def _is_the_world(group: str | None, members: list[WatchdogLine], evidence: LogEvidence) -> bool:
    if group is not None:
        return group == "0" or "default_pg" in group
    # A smaller group divides the job, so it has at most half of its ranks.
    size = evidence.job.certain_ranks
    return size is not None and size <= 2 * max(member.group_rank for member in members) < 2 * size


def _groups(lines: list[WatchdogLine]) -> dict[tuple[str | None, int], list[WatchdogLine]]:
    """The lines by process group. A timeout line names no group, but the line after it does."""
    named: dict[tuple[int, int], list[WatchdogLine]] = defaultdict(list)
    for line in lines:
        if line.group:
            named[line.rank, line.group_rank].append(line)
    groups: dict[tuple[str | None, int], dict[tuple[int, bool], WatchdogLine]] = defaultdict(dict)
    for line in lines:
        # A rank reports on its other groups too. This one has enqueued the collective.
        others = named[line.rank, line.group_rank][:16]
        fitting = (other for other in others if (other.enqueued or 0) >= (line.sequence or 0))
        naming = line if line.group else next(fitting, line)
        # Without a GUID, groups of neighbouring ranks are told apart by their first rank.
        members = groups[naming.group, 0 if naming.unique_group else line.rank - line.group_rank]
        members.setdefault((line.rank, line.sequence is None), line)
    return {group: list(members.values()) for group, members in groups.items()}


def _never_entered(members: list[WatchdogLine], stuck: list[WatchdogLine]) -> Iterator[Suspect]:
    oldest = min(member.sequence or 0 for member in stuck)
    waiting = {member.rank for member in stuck}
    for member in members:
        if member.enqueued is not None and member.enqueued < oldest and member.rank not in waiting:
            yield Suspect.rank(
                member.rank,
                f"it enqueued collectives up to {member.enqueued}, and others wait in {oldest}",
            )


def _disagreeing(stuck: list[WatchdogLine], notes: list[str], certain: bool) -> Iterator[Suspect]:
    if len(stuck) < 2:
        return
    by_sequence = _split(stuck, lambda member: member.sequence)
    if len(by_sequence) > 1:
        by_sequence.sort(key=lambda members: members[0].sequence or 0)
        places = "; ".join(f"{_who(m)} in {m[0].sequence}" for m in by_sequence[:4])
        notes.append(f"NCCL's watchdogs stopped in different collectives: {places}.")
        behind, ahead = by_sequence[0], by_sequence[1]
        gap = (ahead[0].sequence or 0) - (behind[0].sequence or 0)
        # Each group counts for itself, so far-apart numbers may be those of two groups.
        if (certain or gap <= 10) and 2 * len(behind) <= len(stuck):
            for member in behind:
                yield Suspect.rank(member.rank, f"its NCCL sequence number is {gap} behind")
        return
    ragged = _RAGGED.search(stuck[0].operation.lower())
    calls = _split(stuck, lambda member: (member.operation, None if ragged else member.sizes))
    if len(calls) == 1:
        notes.append(
            f"NCCL's watchdogs of {_who(stuck)} agree: {stuck[0].operation} number "
            f"{stuck[0].sequence}. The cause is a rank that did not report, or the network."
        )
        return
    calls.sort(key=len, reverse=True)
    described = "; ".join(f"{_who(m)} called {_call(m[0])}" for m in calls[:4])
    notes.append(f"The ranks disagree on collective {stuck[0].sequence}: {described}.")
    if 2 * len(calls[0]) > len(stuck):
        for member in (member for odd in calls[1:] for member in odd):
            reason = f"it called {_call(member)} while most ranks called {_call(calls[0][0])}"
            yield Suspect.rank(member.rank, reason)


def _silent(
    members: list[WatchdogLine],
    stuck: list[WatchdogLine],
    lines: list[WatchdogLine],
    evidence: LogEvidence,
) -> tuple[list[Suspect], str | None]:
    """The ranks that did not time out if they are few, with a caveat if this may be an excerpt."""
    if any(member.rank != member.group_rank for member in members):
        return [], None
    stated = max(evidence.job.certain_ranks or 0, len(evidence.ranks_with_own_file))
    size = min(max(stated, *(member.rank + 1 for member in members)), MAX_RANKS)
    waiting = {line.rank for line in lines if line.sequence is not None}
    absent = [rank for rank in range(size) if rank not in waiting]
    if not absent or 3 * len(absent) > len(stuck):
        return [], None
    reason = f"{len(stuck)} other ranks timed out in a collective, and this one did not"
    doubt = doubt_about_silence(absent, size, stuck, evidence)
    return [Suspect.rank(rank, reason) for rank in absent], doubt


def _split(
    members: list[WatchdogLine], key: Callable[[WatchdogLine], Hashable]
) -> list[list[WatchdogLine]]:
    parts = defaultdict(list)
    for member in members:
        parts[key(member)].append(member)
    return list(parts.values())


def _who(members: list[WatchdogLine]) -> str:
    return listed("rank", (member.rank for member in members))


def _call(member: WatchdogLine) -> str:
    return member.operation + (" (in {}, out {})".format(*member.sizes) if member.sizes else "")

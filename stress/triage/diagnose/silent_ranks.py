"""Names a rank by its silence, where no line names it but every other rank has reported."""

import re
from bisect import bisect

from stress.kinds import FailureKind as Kind
from stress.triage.decode.ep_timeouts import MAX_RANKS, Library
from stress.triage.decode.evidence import LogEvent, LogEvidence, PrintTime
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.excerpts import doubt_about_silence
from stress.triage.diagnose.findings import Suspect
from stress.triage.diagnose.separate_jobs import WaitReport, why_separate

MIN_REPORTERS = 2  # one rank's report may be about its own path
_CLOSED = ("peer_closed", "peer_reset", "gloo_traffic")
_OF_A_DEATH = (Role.DEATH, Role.AFTERMATH, Role.HINT, Role.WARNING)
_JOB_WAS_ENDED = r"(?i)due to (?:time limit|preemption)"


def lost_peer(
    first: LogEvent, events: list[LogEvent], evidence: LogEvidence
) -> tuple[list[Suspect], list[str]]:
    """The one rank that reported no closed connection if all the others did, or else a caveat."""
    job = evidence.job
    if first.role not in (Role.PEER_LOST, Role.DEATH) or job.ambiguous:
        return [], []
    printed = [event for event in events if not event.mentioned and event.role not in _OF_A_DEATH]
    closed = [e for e in printed if e.signature.name in _CLOSED and e.kind is Kind.NETWORK_ERROR]
    reporters = {event.rank for event in closed if event.rank is not None}
    # A report with no rank may be the silent rank's.
    if any(e.rank is None and not e.bare for e in closed) or _of_several_runs(closed, evidence):
        return [], []
    # When the scheduler ends a job, some rank is merely the first to go.
    if any(re.search(_JOB_WAS_ENDED, event.message) for event in events):
        return [], []
    seen = {*evidence.ranks_with_own_file, *(e.rank for e in events if e.rank is not None)}
    size = min(max(job.ranks or 0, max(seen, default=0) + 1), MAX_RANKS)
    silent = set(range(size)) - reporters
    if len(reporters) < MIN_REPORTERS or len(silent) != 1 or any(e.rank in silent for e in printed):
        return [], []
    if doubt := doubt_about_silence(silent, size, closed, evidence):
        return [], [doubt]
    reason = f"the other {len(reporters)} ranks report a closed connection, and this one does not"
    return [Suspect.rank(silent.pop(), reason)], []


def _of_several_runs(closed: list[LogEvent], evidence: LogEvidence) -> bool:
    """Whether the reports are of different servers, or of one server before and after a restart."""
    reports = [
        WaitReport(e.rank, None, e.file, e.place, PrintTime(0, e.stamp, e.stamp))
        for e in closed
        if e.rank is not None
    ]
    in_two_logs = len({(r.rank, r.file, r.place) for r in reports}) > len({r.rank for r in reports})
    # Where several hosts write to one file, each prints a start of its own.
    runs = {(e.file, e.place, bisect(evidence.starts.get(e.file, []), e.line)) for e in closed}
    restarted = len(runs) > len({(event.file, event.place) for event in closed})
    return in_two_logs or restarted or why_separate(reports, None) is not None


def absent_from_barrier(evidence: LogEvidence) -> list[Suspect]:
    """The ranks that DeepGEMM's barrier lacks, if every rank that it counts has timed out in it."""
    timeouts = (line.timeout for line in evidence.timeouts.values())
    lines = [dict(each.fields) for each in timeouts if each.library is Library.DEEPGEMM]
    lines = [fields for fields in lines if {"rank", "counter", "signal", "target"} <= fields.keys()]
    states = {(fields["counter"][0], fields["signal"][0], fields["target"][0]) for fields in lines}
    # The count is checked against the reports below, so a log that is cut cannot mislead.
    if len(states) != 1 or evidence.folded_by_ray or evidence.job.ambiguous:
        return []
    # The signal counts up to the number of ranks, and in the next round down to zero.
    _, signal, target = states.pop()
    size = min(target or evidence.job.certain_ranks or 0, MAX_RANKS)
    absent = set(range(size)) - {fields["rank"][0] for fields in lines}
    if len(absent) != abs(target - signal) or (evidence.job.ranks or size) != size:
        return []
    arrived = size - len(absent)
    reason = f"DeepGEMM's barrier counts {arrived} of {size} ranks, and those timed out in it"
    return [Suspect.rank(rank, reason) for rank in sorted(absent)]

"""Names a rank by its silence, where no line names it but every other rank has reported."""

from stress.kinds import FailureKind as Kind
from stress.triage.decode.ep_timeouts import MAX_RANKS, Library
from stress.triage.decode.evidence import LogEvent, LogEvidence
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.findings import Suspect

# One rank's report may be about its own path, and two of an unknown number may be an excerpt.
MIN_REPORTERS = 2
MIN_REPORTERS_OF_UNKNOWN_JOB = 3
_CLOSED = ("peer_closed", "peer_reset", "gloo_traffic")
_OF_A_DEATH = (Role.DEATH, Role.AFTERMATH, Role.HINT, Role.WARNING)


def lost_peer(first: LogEvent, events: list[LogEvent], evidence: LogEvidence) -> list[Suspect]:
    """The one rank that reported no closed connection, if all the others did."""
    job = evidence.job
    if first.role not in (Role.PEER_LOST, Role.DEATH) or not evidence.complete or job.ambiguous:
        return []
    printed = [event for event in events if not event.mentioned and event.role not in _OF_A_DEATH]
    closed = [e for e in printed if e.signature.name in _CLOSED and e.kind is Kind.NETWORK_ERROR]
    reporters = {event.rank for event in closed if event.rank is not None}
    # A report with no rank may be the silent rank's, and a rank in two logs is of two jobs.
    sources = {(event.rank, event.file, event.place) for event in closed if event.rank is not None}
    if len(sources) > len(reporters) or any(e.rank is None and not e.bare for e in closed):
        return []
    seen = {*evidence.ranks_with_own_file, *(e.rank for e in events if e.rank is not None)}
    size = min(max(job.ranks or 0, max(seen, default=0) + 1), MAX_RANKS)
    known = job.certain_ranks == size or len(evidence.ranks_with_own_file) == size
    silent = set(range(size)) - reporters
    enough = len(reporters) >= (MIN_REPORTERS if known else MIN_REPORTERS_OF_UNKNOWN_JOB)
    if not enough or len(silent) != 1 or any(event.rank in silent for event in printed):
        return []
    reason = f"the other {len(reporters)} ranks report a closed connection, and this one does not"
    unsure = "" if known else f". That holds if the job has only these {size} ranks"
    return [Suspect.rank(silent.pop(), reason + unsure)]


def absent_from_barrier(evidence: LogEvidence) -> list[Suspect]:
    """The ranks that DeepGEMM's barrier lacks, if every rank that it counts has timed out in it."""
    timeouts = (line.timeout for line in evidence.timeouts.values())
    lines = [dict(each.fields) for each in timeouts if each.library is Library.DEEPGEMM]
    lines = [fields for fields in lines if {"rank", "counter", "signal", "target"} <= fields.keys()]
    states = {(fields["counter"][0], fields["signal"][0], fields["target"][0]) for fields in lines}
    if len(states) != 1 or not evidence.complete or evidence.job.ambiguous:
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

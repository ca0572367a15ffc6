"""Names the rank that alone printed the first cause, if the logs show that the others did not.

An error that several ranks hit is in the program, and any excerpt may leave their lines out. So
each other rank needs a file of its own, or a message that it waited for a peer or lost one.
"""

from stress.kinds import FailureKind, Phase
from stress.triage.decode.ep_timeouts import MAX_RANKS
from stress.triage.decode.evidence import LogEvent, LogEvidence
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.ep_waits import EPWaits
from stress.triage.diagnose.findings import Suspect, listed

_OWN_FAULT = (Role.HARDWARE, Role.FAULT, Role.CRASH, Role.RELAY)
_OF_A_VICTIM = (Role.LINK, Role.WAIT, Role.PEER_LOST)


def lone_fault(
    first: LogEvent, events: list[LogEvent], evidence: LogEvidence, waits: EPWaits
) -> tuple[list[Suspect], list[str]]:
    """Returns that rank as a suspect, or a caveat that says why it is none."""
    if first.rank is None or first.mentioned or first.role not in _OWN_FAULT:
        return [], []
    printed = [event for event in events if not event.mentioned and event.role is not Role.HINT]
    others = {*(e.rank for e in printed), *waits.reporters} - {first.rank, None}
    if not others or not _is_alone(first, printed):
        return [], []
    if _may_be_a_victim(first, events, evidence, waits):
        return [], []
    spared = {e.rank for e in printed if e.role in _OF_A_VICTIM}
    spared |= waits.reporters | evidence.ranks_with_own_file
    stated = evidence.job.certain_ranks
    seen = max(rank for rank in (first.rank, *others, *spared) if rank is not None) + 1
    size = min(max(evidence.job.ranks or 0, seen), MAX_RANKS)
    if unseen := set(range(size)) - spared - {first.rank}:
        gap = f"they do not show how {listed('rank', unseen)} ended"
    elif size not in (stated, len(evidence.ranks_with_own_file)):
        gap = "they do not give the job's size"
    elif not evidence.complete:
        gap = "some of their lines are missing"
    else:
        reason = "only this rank printed the first cause. The others printed only its consequences"
        return [Suspect.rank(first.rank, reason)], []
    return [], [
        f"Only rank {first.rank} has the first cause in these logs, but {gap}, so other ranks may "
        "have had it too. Give every rank's whole output and the launch command."
    ]


def _is_alone(first: LogEvent, printed: list[LogEvent]) -> bool:
    alike = [e for e in printed if e.kind is first.kind and e.role in _OWN_FAULT]
    if any(e.rank != first.rank and (e.rank is not None or e.worker) for e in alike):
        return False
    # A line with no rank is the same process's only if it comes from the same place.
    return len({(event.file, event.place) for event in alike}) == 1


def _may_be_a_victim(
    first: LogEvent, events: list[LogEvent], evidence: LogEvidence, waits: EPWaits
) -> bool:
    """Whether the rank may have got its error only by waiting for a peer or reading from it."""
    if first.signature.name in ("size_mismatch", "nccl_truncated", "nan_check"):
        return True
    if first.role is not Role.RELAY or first.rank in waits.awaited:
        return False
    job = evidence.job
    in_use = job.text("deepep") or "deepep" in job.text("exchange")
    exchanges = (Phase.DISPATCH, Phase.COMBINE)
    seen = any(e.kind is FailureKind.EP_TIMEOUT or e.phase in exchanges for e in events)
    return bool(in_use or seen) or first.signature.name == "peer_memory"

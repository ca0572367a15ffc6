"""Triage from start to end: scan the logs, pick the first cause, and name the suspects."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from stress.kinds import FailureKind, Phase
from stress.triage.decode.evidence import LogEvent, LogEvidence
from stress.triage.decode.scan import scan
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose import notes
from stress.triage.diagnose.bad_versions import version_findings
from stress.triage.diagnose.caveats import caveats
from stress.triage.diagnose.collectives import compare_watchdogs, why_separate_jobs
from stress.triage.diagnose.ep_waits import EPWaits, ep_waits
from stress.triage.diagnose.findings import Cause, Diagnosis, Observation, Suspect
from stress.triage.diagnose.first_cause import CLEAR_LEAD_S, first_cause, lead_s, or_described
from stress.triage.diagnose.global_ranks import rank_by_file_name
from stress.triage.diagnose.harmless import count_unanswered_waits, demote_harmless
from stress.triage.diagnose.likely_causes import likely_causes
from stress.triage.diagnose.lone_fault import lone_fault
from stress.triage.diagnose.silent_ranks import absent_from_barrier, lost_peer
from stress.triage.diagnose.stacks import read_stacks
from stress.triage.diagnose.vllm_ranks import rank_workers
from stress.triage.diagnose.wait_suspects import MAX_SUSPECTS, wait_suspects
from stress.triage.read.sources import Log, find_sources


@dataclass(frozen=True)
class TriageCase:
    """A diagnosis with the evidence behind it, which writing a scenario needs."""

    diagnosis: Diagnosis
    evidence: LogEvidence
    waits: EPWaits
    bad_versions: list[Cause]


def triage(*logs: Log | Iterable[Log]) -> Diagnosis:
    """Find the first cause in log files, folders, streams, lists of these, or `-` for stdin.

    Raises `BadInput` if they cannot be read.
    """
    return examine(*logs).diagnosis


def examine(*logs: Log | Iterable[Log]) -> TriageCase:
    evidence = scan(find_sources(logs))
    count_unanswered_waits(evidence)
    events = list(evidence.events.values())
    rank_workers(evidence)
    rank_by_file_name(evidence)
    demote_harmless(events, evidence.starts)
    waits = ep_waits(evidence)
    first = first_cause(events, waits)
    stacks = read_stacks(first, evidence)
    first = stacks.stall or or_described(first, evidence.symptoms)
    observations = _observations(first, _without_own_traceback(first, events, evidence))
    kinds = [seen.kind for seen in observations if seen.relation == "consequence"]
    by_nccl, compared, unsure = compare_watchdogs(evidence)
    if separate := why_separate_jobs(evidence):
        by_nccl, compared = [], []
        waits.separate_jobs = waits.separate_jobs if waits.edges else separate
    alone, not_alone = lone_fault(first, events, evidence, waits) if first else ([], [])
    lost, not_lost = lost_peer(first, events, evidence) if first else ([], [])
    suspects = _suspects(first, events, evidence, waits, by_nccl, lost) if first else []
    suspects = _distinct([*alone, *suspects])
    suspects = suspects or stacks.suspects
    size = waits.ranks_per_node
    crosses_nodes = any(edge.rank // size != edge.awaited // size for edge in waits.edges)
    findings = version_findings(first, evidence) if first else []
    bad_versions = [Cause(found.message, found.advice) for found in findings]
    diagnosis = Diagnosis(
        failure=observations[0] if first else None,
        consequences=[kind for kind in dict.fromkeys(kinds) if kind is not FailureKind.UNKNOWN],
        reporters=sorted({*waits.reporters, *stacks.waiting}),
        awaited=sorted(waits.awaited or stacks.awaited),
        waits=waits.edges,
        suspects=suspects,
        notes=[
            *([*notes.decode(first, events, evidence), *compared] if first else []),
            *stacks.notes,
        ],
        causes=[
            *bad_versions,
            *(likely_causes(first, observations[0].phase, crosses_nodes) if first else []),
        ],
        caveats=[
            *caveats(first, events, evidence, waits),
            *([] if suspects else [*not_alone, *not_lost]),
            *(unsure if first else []),
            *stacks.caveats,
        ],
        evidence=observations,
        files=evidence.files,
    )
    return TriageCase(diagnosis, evidence, waits, bad_versions)


def _without_own_traceback(
    first: LogEvent | None, events: list[LogEvent], evidence: LogEvidence
) -> list[LogEvent]:
    """Leaves out the line that only marks where the first cause's traceback is cut off."""
    cut = evidence.cut_traceback_of(first) if first else None
    return [e for e in events if e is first or not cut or (e.file, e.line) != (cut.file, cut.line)]


def _observations(first: LogEvent | None, events: list[LogEvent]) -> list[Observation]:
    def observed(event: LogEvent) -> Observation:
        relation: Literal["first", "same", "consequence", "mention", "hint"] = "consequence"
        if event is first:
            relation = "first"
        elif event.role in (Role.HINT, Role.WARNING):
            relation = "hint"
        elif event.mentioned:
            relation = "mention"
        elif first and event.kind is first.kind:
            relation = "same"
        elif first and (lead_s(event, first) or 0) > CLEAR_LEAD_S:
            relation = "hint"  # it came well before the first cause, so the job survived it
        return Observation(
            kind=event.kind,
            phase=event.phase,
            signature=event.signature.name,
            rank=event.rank,
            file=event.file,
            line=event.line,
            message=event.message,
            count=event.count,
            relation=relation,
        )

    others = [observed(event) for event in events if event is not first]
    if first is None:
        return others
    # The first line of a failure seldom has the traceback. Another of its kind may.
    alike = [event for event in events if event.kind is first.kind and event.role is not Role.HINT]
    alike.sort(key=lambda event: (event is not first, event.mentioned))
    alike += [event for event in events if event.signature.name == "capture_failed"]
    phase = next((event.phase for event in alike if event.phase is not Phase.UNKNOWN), first.phase)
    return [replace(observed(first), phase=phase), *others]


def _suspects(
    first: LogEvent,
    events: list[LogEvent],
    evidence: LogEvidence,
    waits: EPWaits,
    by_nccl: list[Suspect],
    lost: list[Suspect],
) -> list[Suspect]:
    found = []
    if first.role is Role.DEATH:
        # Other lines about a death carry the rank of whoever noticed it.
        summaries = (e for e in events if e.role is Role.DEATH and e.message.startswith("exitcode"))
        dead = {event.rank for event in summaries if event.rank is not None}
        if len(dead) == 1:
            found.append(Suspect.rank(dead.pop(), "torchrun reports that a signal ended it first"))
    # With lines left out, a rank that seems to end a chain may be in the middle of one.
    if not (evidence.overflowed or waits.separate_jobs):
        # A rank that is missing from a collective may only be stuck in an EP kernel.
        by_nccl = [suspect for suspect in by_nccl if suspect.ranks[0] not in waits.reporters]
        found += wait_suspects(waits, evidence.folded_by_ray) or by_nccl
        found = found or absent_from_barrier(evidence) or lost
    return found


def _distinct(found: list[Suspect]) -> list[Suspect]:
    unique: dict[tuple[object, ...], Suspect] = {}
    for suspect in found:
        unique.setdefault((suspect.kind, *suspect.ranks), suspect)
    return list(unique.values())[:MAX_SUSPECTS]

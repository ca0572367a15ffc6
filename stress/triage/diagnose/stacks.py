"""What the stack dumps in the logs add to a diagnosis."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stress.kinds import FailureKind
from stress.triage.decode.evidence import MAX_MESSAGE_CHARS, LogEvent, LogEvidence
from stress.triage.decode.signatures.model import LogSignature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.findings import PASTED_STACKS, Suspect, listed
from stress.triage.read.lines import printable

if TYPE_CHECKING:
    from stress.analysis.stacks_text import ProcessSample

MAX_POSITIONS = 8

_STALL = LogSignature("stack_dump", FailureKind.STALL, Role.WAIT, ())
_LOOKS_STALLED = LogSignature(PASTED_STACKS, FailureKind.STALL, Role.WAIT, ())


@dataclass(frozen=True)
class StackReading:
    stall: LogEvent | None = None  # set if the dumps are the first cause
    waiting: list[int] = field(default_factory=list)
    awaited: list[int] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def read_stacks(first: LogEvent | None, evidence: LogEvidence) -> StackReading:
    """`first` is the first cause by the other messages."""
    nothing_else = first is None or first.shows_no_cause
    timed_out = not nothing_else and first is not None and first.role is Role.WAIT
    # An engine also dumps its stacks as it crashes, and when a wait is merely long.
    files = [file for file in evidence.stacks if timed_out or file not in evidence.recovered]
    if not files or not (nothing_else or timed_out):
        return StackReading()
    from stress.analysis.stacks import diagnose_stacks
    from stress.analysis.stacks_findings import Motion
    from stress.analysis.stacks_ranks import rank_records

    samples = [sample for file in files for sample in evidence.stacks[file]]
    found = diagnose_stacks(samples, known_stalled=timed_out)
    records = rank_records(samples, timed_out) if found.awaited else []
    awaited = (record.samples[-1] for record in records if record.rank in found.awaited)
    cut = [sample for sample in awaited if _is_cut(sample, samples)]
    if cut and len(cut) < len(samples):
        samples = [sample for sample in samples if sample not in cut]
        found = diagnose_stacks(samples, known_stalled=timed_out)
    summary, caveats = printable(found.summary), list(map(printable, found.caveats))
    caveats += [f"The dump in line {sample.line} is cut off, so it is left out." for sample in cut]
    places = [
        printable(f"Stack of {_who(at.ranks, at.processes)}: {at.where}.")
        for at in found.positions[:MAX_POSITIONS]
    ]
    if found.motion is not Motion.STALLED:
        return StackReading(notes=[summary, *places], caveats=caveats)
    message = summary[:MAX_MESSAGE_CHARS]
    signature = _STALL if found.is_proven else _LOOKS_STALLED
    stall = LogEvent(signature, files[0], samples[0].line, message, found.phase)
    reason = summary[0].lower() + summary[1:].removesuffix(".")
    return StackReading(
        stall=stall if nothing_else else None,
        waiting=found.waiting if nothing_else else [],
        awaited=found.awaited,
        suspects=[Suspect.rank(rank, reason) for rank in found.culprits],
        notes=places if nothing_else else [summary, *places],
        caveats=caveats,
    )


def _is_cut(sample: "ProcessSample", samples: list["ProcessSample"]) -> bool:
    """Whether the dump is only the start of another's, and so stands apart by what it lacks."""
    own = _calls(sample)
    peers = (_calls(other) for other in samples if other.pid != sample.pid)
    is_pasted = sample.seen.status is None
    return is_pasted and any(len(calls) > len(own) and calls[: len(own)] == own for calls in peers)


def _calls(sample: "ProcessSample") -> list[str]:
    return [frame.function for thread in sample.threads for frame in thread.frames]


def _who(ranks: list[int], processes: list[str]) -> str:
    if ranks:
        return listed("rank", ranks)
    return processes[0] + (f" and {len(processes) - 1} more" if processes[1:] else "")

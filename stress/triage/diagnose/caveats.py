"""What the logs cannot tell, and what the user can add to find out."""

from collections.abc import Iterator

from stress.kinds import FailureKind
from stress.triage.decode.evidence import CutTraceback, LogEvent, LogEvidence
from stress.triage.decode.log_end import NO_THROUGHPUT
from stress.triage.decode.repeated_waits import REPEATED_WAITS
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.decode.symptoms import DESCRIBED
from stress.triage.diagnose.ep_waits import EPWaits
from stress.triage.diagnose.findings import listed
from stress.triage.diagnose.first_cause import STALE_S, lead_s
from stress.triage.diagnose.wait_suspects import late_or_cut_off, why_undecided

_SAY_LITTLE = (Role.AFTERMATH, Role.WARNING, Role.HINT)
_NOTHING_KNOWN = "No known failure message was found"


def caveats(
    first: LogEvent | None, events: list[LogEvent], evidence: LogEvidence, waits: EPWaits
) -> Iterator[str]:
    yield from (
        f"This could not be read, or only in part: {problem}." for problem in evidence.unread[:20]
    )
    if len(evidence.unread) > 20:
        yield f"{len(evidence.unread) - 20} more files were not read."
    if first is None:
        if evidence.size_bytes == 0:
            yield "The input is empty."
        elif any(e.signature.name in REPEATED_WAITS for e in events if _is_open(e, evidence)):
            yield (
                "The engine waits as the log ends, but a healthy one also waits this long, as "
                "when it compiles. Give the later lines, or run `epstress snapshot` on it."
            )
        elif not evidence.stacks:
            nothing = "No message here shows a failure" if events else _NOTHING_KNOWN
            yield (
                f"{nothing}. A hung job prints none until it times out, "
                "so run `epstress snapshot` on it."
            )
        if any(event.signature.name == "asked_to_stop" for event in events):
            yield "The job was told to stop. The pod's events may say by whom."
        return
    if evidence.folded_by_ray:
        yield (
            "Ray folded lines that differ only in their numbers (`repeated Nx`), so a rank's "
            "silence proves nothing. Set RAY_DEDUP_LOGS=0, or triage Ray's per-worker log files."
        )
    if evidence.job.ambiguous:
        yield "The logs describe servers of different sizes. A scenario uses the first size."
    if evidence.overflowed:
        yield "There are too many distinct messages to keep, so no chain of waits was followed."
    if evidence.unplaced_workers:
        yield (
            "vLLM's TP index starts at 0 in each DP replica, and the logs do not show some "
            "workers' replica or the TP size, so their lines have no rank. Add each node's command."
        )
    yield from _about_first(first, events, evidence)
    yield from _about_cuts(first, evidence)
    yield from _about_waits(first, waits, evidence.folded_by_ray)


def _is_open(event: LogEvent, evidence: LogEvidence) -> bool:
    return not event.mentioned and event.file not in evidence.recovered


def _cut_instead_of_an_error(first: LogEvent, evidence: LogEvidence) -> CutTraceback | None:
    return evidence.cut_traceback_of(first) if first.shows_no_cause else None


def _about_cuts(first: LogEvent, evidence: LogEvidence) -> Iterator[str]:
    own = _cut_instead_of_an_error(first, evidence)
    if cut := next((cut for cut in evidence.cut_tracebacks if cut is not own), None):
        yield (
            f"The traceback at {cut.file}:{cut.line} is cut off before its error, so lines are "
            "missing, and a rank's silence proves nothing."
        )


def _about_first(first: LogEvent, events: list[LogEvent], evidence: LogEvidence) -> Iterator[str]:
    if first.signature.name == DESCRIBED:
        yield "This is only what the report's author says. No log line shows it, or its cause."
    elif _cut_instead_of_an_error(first, evidence):
        yield "The traceback is cut off before its error. Give the lines that follow it."
    elif first.mentioned:
        yield "The first cause is only mentioned in prose or source code. No log line shows it."
    elif first.signature.name in ("nccl_system", "nccl_error", "nccl_cuda_error"):
        yield "This is only NCCL's error code. With NCCL_DEBUG=WARN it prints the reason."
    elif first.signature.name in (*REPEATED_WAITS, NO_THROUGHPUT.name):
        yield "The log ends while the engine waits. It may only be slow: `epstress snapshot` tells."
    elif first.role in (Role.AFTERMATH, Role.PEER_LOST):
        yield "This only reports an earlier failure, whose error was not found in these logs."
    elif first.signature.name == "logged_error":
        yield "This error is not a known one, and the log does not show that it made the job fail."
    elif first.role is Role.WARNING:
        yield "This is only a warning, and the log does not show that it made the job fail."
    elif first.role is Role.FRAMED:
        yield "This message is not a known one. Its kind is inferred from where it was printed."
    elif first.role is Role.STRAY and first.signature.name not in (
        "executor_failed",
        "capture_failed",
    ):
        yield "The log does not show that this exception ended a worker."
    rivals = [e for e in events if e.kind is not first.kind and not e.mentioned]
    rivals = [event for event in rivals if event.role not in _SAY_LITTLE]
    leads = [lead_s(first, event) for event in rivals]
    if any(lead is not None and abs(lead) > STALE_S for lead in leads):
        yield "The failures are over half an hour apart, so they may be separate incidents."
    for event, lead in zip(rivals, leads, strict=True):
        if lead is None and event.file != first.file and event.role is first.role:
            yield f"No timestamps show whether this or the {event.kind} in {event.file} came first."
            break


def _about_waits(first: LogEvent, waits: EPWaits, folded: bool) -> Iterator[str]:
    if any(edge.node_local for edge in waits.edges):
        yield (
            "Some lines number ranks within a node and do not say which node, so they are left "
            "out of the reporters, the awaited ranks and the suspects."
        )
    if waits.experts:
        yield f"From the model's name, {waits.experts} experts are assumed, split evenly by rank."
    elif waits.by_expert:
        yield (
            "Some lines may wait for an expert, whose rank cannot be found without the numbers "
            "of experts and ranks. Add the launch command."
        )
    if waits.ranks_or_nodes:
        yield (
            f"The Gin signal lines wait for {listed('number', waits.ranks_or_nodes)}: a rank in "
            "direct mode, and a node in hybrid mode. Give each rank's output as `rank-N.log`."
        )
    if waits.guessed:
        yield f"The lines do not give the ranks per node. {waits.ranks_per_node} is assumed."
    if waits.separate_jobs:
        yield (
            f"{waits.separate_jobs}. These may be several groups or runs, so no chain of waits "
            "was followed. Triage each server and each run separately."
        )
    elif not folded and late_or_cut_off(waits):
        yield "The waits do not show whether the suspect was late or its network path failed."
    elif not folded and (undecided := why_undecided(waits)):
        yield undecided
    elif waits.awaited - waits.reporters:
        yield "An awaited rank that has no line here may be waiting too. Add the other nodes' logs."
    elif waits.graph.is_deadlocked:
        yield "The waits form a cycle, so no single rank is at the end of them."
    elif first.kind is FailureKind.EP_TIMEOUT and not (waits.edges or waits.ranks_or_nodes):
        yield "These timeouts do not say whom they waited for."

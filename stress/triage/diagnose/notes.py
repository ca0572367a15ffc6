"""Explains what is in the messages: Xids, RDMA status codes, assertions and TMA descriptors."""

import re
from collections import Counter
from collections.abc import Iterator

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.decode import tma
from stress.triage.decode.evidence import LogEvent, LogEvidence
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.ep_assertions import failed_condition

_XIDS = {
    13: "an exception in a kernel, usually the program's fault",
    31: "a GPU page fault, usually the program's fault",
    43: "a program stopped after its own fault",
    45: "a clean-up after an earlier error or a kill",
    48: "a double-bit ECC error",
    62: "a halt of an internal microcontroller",
    63: "a remapped memory row",
    64: "a failure to remap a memory row",
    74: "an NVLink error",
    79: "a GPU that fell off the bus",
    92: "a high rate of corrected ECC errors",
    94: "an ECC error that was contained to one program",
    95: "an ECC error that was not contained",
    109: "a context switch that timed out",
    119: "a timeout of the GPU's firmware (GSP)",
    120: "an error in the GPU's firmware (GSP)",
    140: "an ECC error that could not be recovered",
    **dict.fromkeys(range(144, 151), "an NVLink error"),
    154: "a notice of the recovery that another Xid calls for",
}
# `ibv_wc_status`
_COMPLETIONS = {
    4: "a local protection error: the memory is not registered as the NIC expects",
    5: "a flush: the queue pair had already failed, and this only reports it",
    10: "a remote access error: the peer's memory is not registered, or no longer",
    11: "a remote operation error",
    12: "retries exceeded: the peer never acknowledged, so it or the path to it is gone",
    13: "receiver-not-ready retries exceeded: the peer is alive and posted no receive",
}
_REPORTED_AT_ONCE = ("launch_refused", "kernel_assertion", "kernel_library_assertion")
_STICKY = (Kind.ILLEGAL_ADDRESS, Kind.LAUNCH_FAILURE, Kind.DEVICE_ASSERT)


def decode(first: LogEvent, events: list[LogEvent], evidence: LogEvidence) -> list[str]:
    notes = [*_about_first(first, events, evidence), *_about_consequences(first, events)]
    for event in events[:200]:
        notes += _about_numbers(event)
    notes += _about_the_network(first, events)
    if first.kind is Kind.EP_TIMEOUT:
        notes += _about_timeouts(evidence)
    return list(dict.fromkeys(notes))[:12]


def descriptor_of(events: list[LogEvent]) -> tma.Descriptor | None:
    return next(filter(None, (tma.parse(event.dump) for event in events if event.dump)), None)


def _about_first(first: LogEvent, events: list[LogEvent], evidence: LogEvidence) -> Iterator[str]:
    name, job = first.signature.name, evidence.job
    if first.kind is Kind.TMA_DESCRIPTOR and (descriptor := descriptor_of(events)):
        yield from list(tma.explain(descriptor)) or [
            "The printed address, shape, strides and box are each within TMA's limits."
        ]
    elif first.kind is Kind.EP_ASSERTION:
        if condition := failed_condition(first.message):
            yield condition.meaning
    elif name == "dummy_batch_too_large":
        limit = f" ({job.text('requests')})" if job.text("requests") else ""
        yield (
            "An idle rank's dummy batch was padded to the busiest rank's token count and then "
            f"taken for that many requests, which is over max_num_seqs{limit}."
        )
    elif first.kind is Kind.CUBLAS_FAILURE and first.role is Role.RELAY:
        yield (
            "cuBLAS gives this status also when an earlier kernel has faulted, so the failing "
            "call may only be reporting an earlier error."
        )
    elif first.kind in _STICKY and name not in _REPORTED_AT_ONCE:
        yield (
            "CUDA reports this error late, and then from every call. The call that reports it, "
            "such as a GEMM or NCCL's watchdog, is only the first to run after a kernel faulted."
        )
    elif name == "capture_invalidated":
        yield "An earlier error broke the graph capture, and that error is not in the log."
    elif first.kind is Kind.OUT_OF_MEMORY and name == "host_memory":
        yield "The host ran out of memory, not the GPU."
    if first.kind in _STICKY and first.phase is Phase.GRAPH_CAPTURE:
        yield "Kernels do not run during capture, so the fault is in a warm-up run or a replay."


def _about_consequences(first: LogEvent, events: list[LogEvent]) -> Iterator[str]:
    kinds = {event.kind for event in events if not event.mentioned} - {first.kind}
    if first.kind is Kind.EP_TIMEOUT and Kind.LAUNCH_FAILURE in kinds:
        yield "The kernel executes `trap` after its timeout. The launch failure is that trap."
    if first.kind in _STICKY and kinds & {Kind.CUBLAS_FAILURE, Kind.TMA_DESCRIPTOR}:
        yield "After a kernel's fault every CUDA call fails, so the later errors only report it."


def _about_numbers(event: LogEvent) -> Iterator[str]:
    if event.signature.name.startswith("xid"):
        for number in re.findall(r"(?:\): ?|previous Xid )(\d{1,3})\b", event.message):
            if int(number) in _XIDS:
                yield f"Xid {number} is {_XIDS[int(number)]}."
    elif event.signature.name in ("ib_completion", "ib_flush"):
        status = re.search(r"(?:status=(?:\w+\()?|with error )(\d{1,2})\b", event.message)
        if status and int(status[1]) in _COMPLETIONS:
            yield f"RDMA completion status {status[1]} is {_COMPLETIONS[int(status[1])]}."
    elif event.signature.name.startswith("tma") and re.search(r" (70\d|71\d)$", event.message):
        yield "A code from 700 up is not about the descriptor: an earlier kernel had faulted."


def _about_the_network(first: LogEvent, events: list[LogEvent]) -> Iterator[str]:
    skipped = (e for e in events if e.signature.name == "transport_skipped")
    if first.kind is not Kind.OUT_OF_MEMORY and any("IBGDA" in e.message for e in skipped):
        yield (
            "IBGDA did not start. One node can do without it, but across nodes DeepEP V1 then "
            "asserts, faults or hangs in its first dispatch."
        )
    failed = (e.message for e in events if e.signature.name == "ib_completion")
    peers = Counter(peer for text in failed for peer in re.findall(r"from peer ([\w.:]+)<", text))
    if peers.total() > 1:
        named = ", ".join(f"{peer} ({count})" for peer, count in peers.most_common(4))
        yield f"Failed RDMA completions name these peers (and from how many processes): {named}."


def _about_timeouts(evidence: LogEvidence) -> Iterator[str]:
    timeouts = [line.timeout for line in evidence.timeouts.values()]
    if any(dict(timeout.fields).get("meta") == (0, 0, 0, 0) for timeout in timeouts):
        yield (
            "`meta: 0, 0, 0, 0` means that the sender's metadata never arrived, not that it had "
            "no tokens. This rank had passed the preceding barrier, so no rank skipped the call."
        )
    if any("gridsync" in timeout.head for timeout in timeouts):
        yield (
            "DeepGEMM's `grid sync` is a barrier among one GPU's SMs. It times out when SM 0 waits "
            "for another rank, or when another kernel holds some of the SMs."
        )
    if any("checkfailed" in timeout.head for timeout in timeouts):
        yield (
            "`timeout check failed` is a barrier within one node: a `thread` with a value above "
            "0 is a local rank that had not arrived. It may have been waiting for another node."
        )

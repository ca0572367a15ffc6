"""Whether the job got over a message. Healthy servers print tracebacks and errors too."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

import re2

from stress.kinds import FailureKind as Kind
from stress.triage.evidence import Event
from stress.triage.lines import Line
from stress.triage.order import is_of_the_kernel, lead_s
from stress.triage.pages import Page
from stress.triage.signatures import Role, Signature

MAX_LINES_AHEAD = 300
MAX_SUMMARY_LINES = 60
ANOTHER_JOB_S = 7200  # well over the longest default timeout, which is Gloo's half hour
# PyTorch warns once or twice if the store's host exits first, and every second if it is lost.
MAX_WARNINGS_AT_EXIT = 4

_READY = rb"fired up and ready|Application startup complete|bandwidth *: \d|\.\.\. passed"
_SERVING = rb'(?:Prefill|Decode) batch|POST [^\n]{0,80}" 200|generation throughput: [1-9]'
# The end of a run or of a pasted block. What follows may be another run.
_OVER = (
    rb"```|terminate called|[Ss]igquit|SIGQUIT|hit an exception|exit ?code|initialization failed"
    rb'|fatal error|server_args=|non-default args|POST [^\n]{0,80}" 5\d\d'
)
_RETURNED = rb"NCCL (?:error|failure)|nccl\w+Error|NCCL INFO \S+:\d+ (?:\(\w+\) )?-> \d"
_IMPORT = re.compile(r"ImportError|ModuleNotFoundError")
_BAD_REQUEST = re.compile(r"[\w.]{0,80}(?:Value|Validation|Template|JSONDecode)Error")
_STOPS_WITH_THE_JOB = ("killed_job", "worker_died", "secondary_exception")


def with_outcome(
    signature: Signature, page: Page, index: int, line: Line, has_frames: bool
) -> Signature:
    """`signature`, weakened if the lines after it show the job going on."""
    name, either = signature.name, _READY + b"|" + _SERVING
    if signature.role is Role.HINT:
        return signature
    if name == "kv_transfer":
        # That request did fail, but it is no cause of what comes later.
        lived = _comes_next(either, page, index)
        return replace(signature, role=Role.AFTERMATH) if lived else signature
    if name == "killed_job" and _follows_a_summary(page, index):
        return replace(signature, role=Role.AFTERMATH)
    if name == "ib_port":
        sign = either + b"|port active"
    elif name == "request_exception" and _BAD_REQUEST.match(line.body):
        sign = _SERVING + rb'|POST [^\n]{0,80}" 4\d\d'
    elif name == "exception":
        # Other ranks go on serving for a while after one has lost a thread.
        sign = _READY if has_frames else either
    elif signature.role in (Role.FRAMED, Role.WARNING) or name.endswith("_traffic"):
        # Other ranks and other groups finish starting after one has failed to.
        sign = either if _comes_next(_RETURNED, page, index) else either + b"|Init COMPLETE"
    elif name == "secondary_exception":
        sign = either
    elif signature.kind is Kind.TRANSPORT_INIT or _IMPORT.match(line.body):
        sign = _READY
    else:
        return signature
    return signature.as_hint() if _comes_next(sign, page, index) else signature


def _follows_a_summary(page: Page, index: int) -> bool:
    """An engine whose child has failed says so, and then kills its own process tree."""
    near = b"\n".join(page.raw[max(index - MAX_SUMMARY_LINES, 0) : index + 3]).lower()
    return b"sigquit" in near or b"fatal signal from worker" in near


def _comes_next(sign: bytes, page: Page, index: int) -> bool:
    after = b"\n".join(page.raw[index + 1 : index + MAX_LINES_AHEAD])
    found = _searcher(sign).search(after)
    return found is not None and found[1] is not None


@cache
def _searcher(sign: bytes) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(b"(" + sign + b")|" + _OVER, options)


def set_aside(events: list[Event]) -> None:
    """Turn into hints the messages that only the whole of the logs shows to be harmless."""
    failures = [event for event in events if event.role is not Role.HINT]
    stops = {e.file: e.line for e in reversed(events) if e.signature.name == "asked_to_stop"}
    harmless = all(_is_part_of_stopping(event, stops) for event in failures)
    for event in failures if harmless else _of_another_time(failures):
        event.signature = event.signature.as_hint()


def _is_part_of_stopping(event: Event, stops: dict[str, int]) -> bool:
    if event.signature.name == "store_lost" and event.quiet and event.count <= MAX_WARNINGS_AT_EXIT:
        return True
    expected = event.role is Role.PEER_LOST or event.signature.name in _STOPS_WITH_THE_JOB
    return expected and stops.get(event.file, event.line) < event.line


def _of_another_time(failures: list[Event]) -> list[Event]:
    """`dmesg` goes back to the boot, so it holds the errors of earlier jobs."""
    of_the_job = [event for event in failures if event.stamp and not is_of_the_kernel(event)][:100]
    return [
        event
        for event in failures
        if of_the_job
        and is_of_the_kernel(event)
        and all(
            abs(lead_s(event, other, roughly=True) or 0) > ANOTHER_JOB_S for other in of_the_job
        )
    ]

"""Picks the failure that came first.

The order of lines is weak evidence: people paste one node after another, and a kernel's `printf` is
flushed late. So a message's role decides, and times or positions overrule it only where noted.
"""

import re
from collections.abc import Iterable

from stress.kinds import FailureKind as Kind
from stress.triage.decode.evidence import LogEvent
from stress.triage.decode.exceptions import AMBIGUOUS, CUT_TRACEBACK
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.ep_waits import EPWaits
from stress.triage.diagnose.separate_jobs import is_about_whole_hours

# Hosts' clocks differ, and a dying process takes seconds to print its traceback.
CLEAR_LEAD_S = 30
STALE_S = 1800
NEARBY_LINES = 100
_HOUR_S, _MAX_ZONE_HOURS = 3600, 24
GIST_CHARS = 40

_KERNEL = re.compile(r"NVRM|Xid|oom-kill|Out of memory: Kill|segfault at")
# No failure of a GPU or a peer is raised as one of these.
_PYTHON_ONLY = re.compile(r"(?:Attribute|Type|Name|Key|Value|NotImplemented)Error")
_STRENGTH = {role: 2 * at for at, role in enumerate(Role)}
_MENTIONED = _STRENGTH[Role.AFTERMATH] - 1
# The roles that are the cause of a stronger one when they are printed before it.
_WINS_BY_POSITION = {
    Role.CRASH: (Role.RELAY, Role.LINK, Role.WAIT, Role.DEATH),
    Role.RELAY: (Role.LINK, Role.WAIT, Role.DEATH),
    Role.LINK: (Role.WAIT, Role.DEATH),
    Role.WAIT: (Role.DEATH, Role.PEER_LOST),
    Role.DEATH: (Role.STRAY,),
    Role.FRAMED: (Role.PEER_LOST, Role.STRAY),
    Role.PEER_LOST: (Role.STRAY,),
}
# What a kernel's `trap`, or a communicator's abort, can look like to the host.
_AFTER_A_TRAP = (Kind.LAUNCH_FAILURE, Kind.ILLEGAL_ADDRESS, Kind.CUBLAS_FAILURE)


def first_cause(events: Iterable[LogEvent], waits: EPWaits) -> LogEvent | None:
    failures = sorted((event for event in events if event.role is not Role.HINT), key=_strength)
    if not failures:
        return None
    # A report quotes its error before the log, where the same words have a place and a context.
    in_context = {_gist(event) for event in failures if not (event.bare or event.mentioned)}
    failures = [event for event in failures if not (event.bare and _gist(event) in in_context)]
    first = failures[0]
    if first.signature is CUT_TRACEBACK:
        # A report that cuts its traceback short often quotes the error in a sentence.
        first = next((e for e in failures if e.mentioned and e.kind is not Kind.UNKNOWN), first)
    # DeepEP's host code does not see its own GPU fail, so such a rank reports a timeout first.
    own = (e for e in failures if e.role is Role.RELAY and e.rank in waits.never_trapped)
    if first.role is Role.RELAY and (faulted := next(own, None)):
        return faulted
    traps = [e for e in failures if e.kind is Kind.LAUNCH_FAILURE and e.rank in waits.reporters]
    for event in failures[1:]:
        if _overtakes(event, first, waits, traps[:8]):
            first = event
    return next((event for event in failures if _shows_start_up(event, first)), first)


def or_described(first: LogEvent | None, symptoms: list[LogEvent]) -> LogEvent | None:
    """`first`, or the symptom that a report's author describes if that says more."""
    symptom = min(symptoms, key=lambda event: event.kind is Kind.UNKNOWN, default=None)
    if first is None or symptom is None:
        return first or symptom
    if first.signature is CUT_TRACEBACK:
        # An exception ended a worker. It would explain a hang, and gives no wrong output.
        says_less = symptom.kind not in (Kind.STALL, Kind.WRONG_RESULT)
    elif first.role in (Role.AFTERMATH, Role.WARNING):
        says_less = first.kind in (Kind.UNKNOWN, Kind.PROCESS_DIED)
    else:
        says_less = first.mentioned and first.kind is Kind.UNKNOWN
    return symptom if says_less and symptom.kind is not Kind.UNKNOWN else first


def _shows_start_up(event: LogEvent, first: LogEvent) -> bool:
    """Whether `event` shows that the peer which `first` lost was lost during start-up."""
    lost = first.role is Role.PEER_LOST and first.signature.name in AMBIGUOUS
    placed = event.signature.name in (*AMBIGUOUS, "nccl_connect")
    placed = placed and event.kind is Kind.TRANSPORT_INIT
    near = event.file == first.file and abs(event.line - first.line) < NEARBY_LINES
    return lost and placed and near and first.kind is Kind.NETWORK_ERROR and not event.mentioned


def lead_s(event: LogEvent, other: LogEvent, roughly: bool = False) -> int | None:
    """By how many seconds `event` is earlier, if the times show it.

    With `roughly`, a time with a zone and one without are compared too, if they are days apart.
    """
    if event.stamp is None or other.stamp is None:
        return None
    lead = event.stamp.lead_over(other.stamp)
    hours = round(lead / _HOUR_S)
    if event.stamp.zoned != other.stamp.zoned:
        return lead if roughly and abs(hours) > _MAX_ZONE_HOURS else None
    one_clock = event.stamp.zoned or _clock(event) == _clock(other)
    zones = 0 < abs(hours) <= _MAX_ZONE_HOURS and is_about_whole_hours(lead)
    return None if zones and not one_clock else lead


def is_from_dmesg(event: LogEvent) -> bool:
    """Whether the line is from `dmesg`, and so from outside the job's container."""
    return bool(_KERNEL.search(event.message))


def _clock(event: LogEvent) -> tuple[str, str, bool]:
    return event.file, event.place, is_from_dmesg(event)


def _gist(event: LogEvent) -> tuple[str, str, str]:
    return event.file, event.signature.name, event.message[:GIST_CHARS]


def _strength(event: LogEvent) -> tuple[int, int]:
    if event.mentioned and _STRENGTH[event.role] < _MENTIONED:
        # A report's title and first sentences name what it is about.
        return _MENTIONED, event.kind is Kind.UNKNOWN
    if event.role in (Role.AFTERMATH, Role.WARNING):
        # A supervisor says `process_died` whatever happened, so any other word says more.
        vague = {"secondary_exception": 3}.get(event.signature.name, 0)
        vague = vague or {Kind.PROCESS_DIED: 2, Kind.UNKNOWN: 1}.get(event.kind, 0)
        return _STRENGTH[Role.AFTERMATH] + event.mentioned, vague
    return _STRENGTH[event.role], 0


def _overtakes(event: LogEvent, first: LogEvent, waits: EPWaits, traps: list[LogEvent]) -> bool:
    """Whether `event` caused `first`, although its role is no stronger."""
    if event.mentioned or event.role in (Role.AFTERMATH, Role.WARNING):
        return False
    lead = lead_s(event, first)
    earlier = event.file == first.file and event.line < first.line
    if event.role is Role.FRAMED and first.role is not Role.FRAMED:
        # It may have been harmless, so it explains only a vague end that comes soon after it.
        soon = earlier and first.line - event.line < NEARBY_LINES and (lead or 0) < STALE_S
        vague = first.role is Role.DEATH or first.kind in (Kind.UNKNOWN, Kind.STALL)
        return soon and vague and first.signature.name != "killed"
    if event.signature.name == "nccl_system" and first.role is Role.FRAMED:
        return False  # it is the code that NCCL returns after that warning, wherever it is pasted
    if event.role is Role.STRAY:
        fresh = earlier if lead is None else 0 <= lead < STALE_S
        if first.kind is Kind.STALL and event.signature.name == "exception":
            # A thread that ends in an exception leaves the engine waiting for it.
            return fresh and earlier and not event.bare and first.line - event.line < NEARBY_LINES
        return fresh and Role.STRAY in _WINS_BY_POSITION.get(first.role, ())
    if lead is not None and abs(lead) > CLEAR_LEAD_S:
        return lead > 0
    if event.signature.name == "ep_kernel_timeout" and first.kind is not Kind.EP_TIMEOUT:
        if first.role is Role.RELAY and _is_awaited(first, waits):
            return _trapped_too(first, traps, earlier)
        return _explains(first, waits, earlier)
    if event.signature.name == "ep_host_timeout" and first.signature.name == "launch_failure":
        # The host had been waiting for a whole timeout by then, and so had the kernel that trapped.
        return lead is not None or earlier
    if first.signature.name == "ep_kernel_timeout" and event.role is not Role.DEATH:
        return False
    if event.role is first.role:
        return earlier if not lead else lead > 0
    if lead is not None and abs(lead) > 2:
        earlier = lead > 0
    if first.role is Role.FAULT and event.role is Role.CRASH:
        return earlier and bool(_PYTHON_ONLY.match(event.message))
    if first.role is Role.FAULT and first.kind is Kind.ILLEGAL_ADDRESS:
        return earlier and event.role in (Role.LINK, Role.WAIT) and not _is_awaited(first, waits)
    if first.signature.name == "killed_job":
        return earlier  # SGLang ends by killing its own process tree, whatever went wrong
    if first.role is Role.CRASH and event.writer and event.writer == first.writer:
        return earlier
    return earlier and event.role in _WINS_BY_POSITION.get(first.role, ())


def _trapped_too(first: LogEvent, traps: list[LogEvent], timeout_is_earlier: bool) -> bool:
    """Whether an awaited rank's error is a `trap` whose timeout line is not in the log.

    Had that rank failed first, it would have done so a whole timeout before those who waited.
    """
    leads = [lead for trap in traps if (lead := lead_s(first, trap)) is not None]
    return min(leads) <= CLEAR_LEAD_S if leads else timeout_is_earlier


def _explains(first: LogEvent, waits: EPWaits, timeout_is_earlier: bool) -> bool:
    """Whether an EP kernel's timeout, which ends in `trap`, accounts for `first`."""
    if first.role is Role.HARDWARE or _is_awaited(first, waits):
        return False
    if first.role is Role.RELAY or first.kind is Kind.STALL:
        return True
    if first.role is Role.FAULT:
        trapped = first.kind in _AFTER_A_TRAP or first.signature.name == "ep_device_assertion"
        return trapped and timeout_is_earlier
    return timeout_is_earlier


def _is_awaited(event: LogEvent, waits: EPWaits) -> bool:
    """Whether others waited for the event's rank, which did not time out itself."""
    waiting = event.role is Role.WAIT or event.rank in waits.reporters
    return not waiting and event.rank in waits.awaited

"""Settles the messages that only the logs as a whole show to be harmless, or to be a failure."""

import re
from dataclasses import replace

from stress.triage.decode.evidence import LogEvent, LogEvidence
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.first_cause import is_from_dmesg, lead_s

ANOTHER_JOB_S = 7200  # well over the longest default timeout, which is Gloo's half hour
STOPPING_S = 600  # for a server on another node to notice
# PyTorch warns once or twice if the store's host exits first, and every second if it is lost.
MAX_WARNINGS_AT_EXIT = 4
MAX_STOPS = 64
_STOPS_WITH_THE_JOB = ("killed_job", "worker_died", "secondary_exception", "aborted")
_TEARDOWN_ERROR = r"driver shutting down|zmq\.error\.ContextTerminated"
# A launcher also stops the other ranks after one was killed, so only the server's own stop counts.
_STOPS_THE_SERVER = r"Draining requests|Gracefully exiting"
_KILLED_BY_ITS_STOP = r"exit ?code[ :=]{1,2}(?:-9|137)\b"
_SAYS_MORE = (Role.HARDWARE, Role.FAULT, Role.CRASH, Role.RELAY, Role.LINK, Role.WAIT)


def count_unanswered_waits(evidence: LogEvidence) -> None:
    """Makes a stall of the waits that never ended, unless another message says what went wrong."""
    if any(e.role in _SAYS_MORE and not e.mentioned for e in evidence.events.values()):
        return
    waiting = {(event.file, event.writer, event.signature) for event in evidence.unanswered}
    for key, event in list(evidence.events.items()):
        if (event.file, event.writer, event.signature) in waiting:
            del evidence.events[key]
    for event in evidence.unanswered:
        event.signature = replace(event.signature, role=Role.WAIT)
        evidence.events[event.file, event.line] = event


def demote_harmless(events: list[LogEvent], starts: dict[str, list[int]]) -> None:
    """Turns into hints the messages of a requested stop, and `dmesg` lines of other jobs.

    `starts` has, by file, the lines in which a server starts.
    """
    failures = [event for event in events if event.role is not Role.HINT]
    stops = [e for e in events if e.signature.name == "asked_to_stop" and not e.mentioned]
    harmless = all(_is_part_of_stopping(event, stops[:MAX_STOPS], starts) for event in failures)
    for event in failures if harmless else _from_earlier_jobs(failures):
        event.signature = event.signature.as_hint()


def _is_part_of_stopping(
    event: LogEvent, stops: list[LogEvent], starts: dict[str, list[int]]
) -> bool:
    if event.signature.name == "store_lost" and event.quiet and event.count <= MAX_WARNINGS_AT_EXIT:
        return True
    expected = event.role is Role.PEER_LOST or event.signature.name in _STOPS_WITH_THE_JOB
    expected = expected or bool(re.search(_TEARDOWN_ERROR, event.message))
    if not expected and event.role is Role.DEATH and re.search(_KILLED_BY_ITS_STOP, event.message):
        expected, stops = True, [s for s in stops if re.search(_STOPS_THE_SERVER, s.message)]
    started = max((line for line in starts.get(event.file, ()) if line < event.line), default=0)
    return expected and any(_follows(stop, event, started) for stop in stops)


def _follows(stop: LogEvent, event: LogEvent, started: int) -> bool:
    if stop.file == event.file:
        return started < stop.line < event.line
    # A supervisor also stops the others after one has failed, so a tie does not count.
    return 0 < (lead_s(stop, event) or 0) < STOPPING_S


def _from_earlier_jobs(failures: list[LogEvent]) -> list[LogEvent]:
    """`dmesg` goes back to the boot, so it holds the errors of earlier jobs."""
    of_the_job = [event for event in failures if event.stamp and not is_from_dmesg(event)][:100]
    return [
        event
        for event in failures
        if of_the_job
        and is_from_dmesg(event)
        and all(
            abs(lead_s(event, other, roughly=True) or 0) > ANOTHER_JOB_S for other in of_the_job
        )
    ]

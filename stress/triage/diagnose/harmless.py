"""Finds messages that only the logs as a whole show to be harmless."""

from stress.triage.decode.evidence import LogEvent
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.diagnose.first_cause import is_from_dmesg, lead_s

ANOTHER_JOB_S = 7200  # well over the longest default timeout, which is Gloo's half hour
# PyTorch warns once or twice if the store's host exits first, and every second if it is lost.
MAX_WARNINGS_AT_EXIT = 4
_STOPS_WITH_THE_JOB = ("killed_job", "worker_died", "secondary_exception")


def demote_harmless(events: list[LogEvent]) -> None:
    """Turns into hints the messages of a requested stop, and `dmesg` lines of other jobs."""
    failures = [event for event in events if event.role is not Role.HINT]
    stops = {e.file: e.line for e in reversed(events) if e.signature.name == "asked_to_stop"}
    harmless = all(_is_part_of_stopping(event, stops) for event in failures)
    for event in failures if harmless else _from_earlier_jobs(failures):
        event.signature = event.signature.as_hint()


def _is_part_of_stopping(event: LogEvent, stops: dict[str, int]) -> bool:
    if event.signature.name == "store_lost" and event.quiet and event.count <= MAX_WARNINGS_AT_EXIT:
        return True
    expected = event.role is Role.PEER_LOST or event.signature.name in _STOPS_WITH_THE_JOB
    return expected and stops.get(event.file, event.line) < event.line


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

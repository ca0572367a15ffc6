"""Tells whether a rank printed nothing, or its lines may only be missing from an excerpt."""

from collections.abc import Iterable

from stress.kinds import FailureKind
from stress.triage.decode.evidence import LogEvent, LogEvidence, WatchdogLine
from stress.triage.diagnose.findings import listed


def doubt_about_silence(
    silent: Iterable[int],
    size: int,
    reports: Iterable[LogEvent | WatchdogLine],
    evidence: LogEvidence,
) -> str | None:
    """A caveat, unless the logs show that of `size` ranks the `silent` ones made no such report."""
    if not evidence.complete:
        gap = "some lines are missing"
    elif len(evidence.ranks_with_own_file) == size:
        return None
    elif evidence.job.certain_ranks != size:
        gap = "these logs do not give the job's size"
    elif not _reach_the_jobs_end(reports, evidence):
        gap = "these logs stop before the job's end"
    else:
        return None
    return (
        f"There is no such message from {listed('rank', silent)}, but {gap}, so that names no "
        "suspect. Give every node's whole log and the launch command."
    )


def _reach_the_jobs_end(reports: Iterable[LogEvent | WatchdogLine], evidence: LogEvidence) -> bool:
    """Whether in each file a supervisor reports a process's end below the last of the reports."""
    ends: dict[str, int] = {}
    for event in evidence.events.values():
        if event.kind is FailureKind.PROCESS_DIED and not event.mentioned:
            ends[event.file] = max(event.line, ends.get(event.file, 0))
    return all(report.line < ends.get(report.file, 0) for report in reports)

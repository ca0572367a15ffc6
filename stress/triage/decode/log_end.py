"""Failures that have no message, and show only in how a log ends."""

import re
from collections.abc import Iterator
from dataclasses import replace

from stress.analysis.exception_origin import FRAME
from stress.kinds import FailureKind as Kind
from stress.triage.decode.evidence import MAX_MESSAGE_CHARS, LogEvent
from stress.triage.decode.exceptions import NO_FAILURE
from stress.triage.decode.repeated_waits import shows_progress
from stress.triage.decode.signatures.model import LogSignature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.decode.tracebacks import EXCEPTION, cut_phase, traceback_before
from stress.triage.read.line_windows import LogWindow
from stress.triage.read.lines import printable

MAX_LINES = 2000
MAX_LINES_AFTER_A_FRAME = 8
MAX_FRAME_LINES = 150
MIN_STANDSTILL_S = 60
MAX_WAIT_GAP_S = 150

NO_THROUGHPUT = LogSignature("no_throughput", Kind.STALL, Role.WAIT, ())
HEADLESS_TRACEBACK = LogSignature("cut_traceback", Kind.UNKNOWN, Role.AFTERMATH, ())

_STATS = b"generation throughput:"
_WAITS = b"No available shared memory broadcast block"
_RUNS_NOTHING = (
    r"prompt throughput: 0\.0 .{0,30}generation throughput: 0\.0 .{0,120}?"
    r"Running: [1-9].{0,120}?KV cache usage: ([\d.]{1,8})%"
)
# Stacks that are printed on request or beside a warning, and tracebacks that were read whole.
_NOT_CUT = rf"{NO_FAILURE}|\^C|\(most recent call|Call stack:|Warning: "


def stopped_throughput(window: LogWindow, file: str) -> LogEvent | None:
    """vLLM's statistics, if they show running requests and no token for a minute, to the end.

    A long prompt yields no token either, but the KV cache fills meanwhile.
    """
    # By engine: its KV cache's use, and the last and first lines of the run that has that use.
    runs: dict[str, tuple[str, int, int]] = {}
    moved: set[str] = set()
    wait = None
    for at in _from_the_end(window, MAX_LINES):
        if _WAITS in window.raw[at] and wait is None and not runs and not moved:
            wait = at
        if _STATS not in window.raw[at]:
            continue
        line = window[at]
        if re.search(r"throughput: (?!0\.0 )\d", line.body):
            break
        engine = line.place + line.writer + line.body.partition("Avg")[0]
        found = re.search(_RUNS_NOTHING, line.body)
        use, last, _ = runs.get(engine, (found[1] if found else "", at, at))
        if found and found[1] == use and engine not in moved:
            runs[engine] = (use, last, at)
        else:
            moved.add(engine)
    for _, last, first in runs.values():
        # At level INFO vLLM logs such a line only once. A minute's wait for a worker then tells.
        waited = wait is not None and 0 <= _seconds(window, last, wait) <= MAX_WAIT_GAP_S
        is_long = waited or _seconds(window, first, last) >= MIN_STANDSTILL_S
        if is_long and not shows_progress(b"\n".join(window.raw[first:])):
            return _event(NO_THROUGHPUT, window, first, file)
    return None


def headless_traceback(window: LogWindow, file: str) -> LogEvent | None:
    """The last frame of a log that ends inside a traceback whose start is missing too."""
    near = _from_the_end(window, MAX_LINES_AFTER_A_FRAME)
    frames = (at for at in near if b'File "' in window.raw[at] and b", in " in window.raw[at])
    at = next((at for at in frames if FRAME.search(window[at].body)), None)
    if at is None or window[at].quiet:
        return None
    lines = [window[index] for index in range(max(at - MAX_FRAME_LINES, 0), len(window))]
    if any(EXCEPTION.match(line.body) or re.search(_NOT_CUT, line.text) for line in lines):
        return None
    if any(window[index].quiet for index in range(at, len(window))):
        return None  # the job went on
    stack = traceback_before(window, at + 1, window[at].writer).frames
    phase = cut_phase(window, at, stack)
    return replace(_event(HEADLESS_TRACEBACK, window, at, file), phase=phase)


def _seconds(window: LogWindow, first: int, last: int) -> int:
    """The time between two lines, which is negative if it is not known."""
    start, end = window[first].stamp, window[last].stamp
    return start.lead_over(end) if start and end else -1


def _from_the_end(window: LogWindow, count: int) -> Iterator[int]:
    return reversed(range(max(len(window) - count, 0), len(window)))


def _event(signature: LogSignature, window: LogWindow, index: int, file: str) -> LogEvent:
    line = window[index]
    message = printable(line.body[:MAX_MESSAGE_CHARS])[:MAX_MESSAGE_CHARS]
    event = LogEvent(signature, file, window.numbers[index], message)
    event.writer, event.place, event.stamp = line.writer, line.place, line.stamp
    return event

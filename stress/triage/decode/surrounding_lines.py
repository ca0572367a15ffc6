"""Reads what a message leaves out from the lines around it: a time, a rank or a TMA dump."""

import re
from bisect import bisect_right

from stress.triage.decode.evidence import PrintTime
from stress.triage.read.line_windows import LogWindow
from stress.triage.read.lines import LogLine, Timestamp

DUMP_LINES = 14
STAMP_LINES = 12

_GLOBAL_RANK = re.compile(r"Global rank: (\d{1,4}), num_recv")
_STARTS = (b"startup complete", b"fired up and ready", b"server_args=", b"non-default args")


class TimeoutTimeline:
    """Dates one file's EP timeouts, which kernels print without a timestamp."""

    def __init__(self) -> None:
        self._number = 0
        self._last: PrintTime | None = None

    def moment(self, window: LogWindow, index: int) -> PrintTime:
        number, last = window.numbers[index], self._last
        starts, adjacent = (last.starts, number - self._number < 2) if last else (0, False)
        if last and not adjacent:
            skipped = b"\n".join(window.raw[bisect_right(window.numbers, self._number) : index])
            starts += any(mark in skipped for mark in _STARTS)
        if last and adjacent and window[index].stamp is None:
            ahead = min(index + STAMP_LINES, len(window) - 1)
            before, after = last.before, last.after or window[ahead].stamp
        else:
            before = _first_stamp(window, range(index, max(index - STAMP_LINES, -1), -1))
            after = _first_stamp(window, range(index, min(index + STAMP_LINES + 1, len(window))))
        if before and after and before.lead_over(after) < 0:
            before = after = None  # another log was pasted here
        self._number, self._last = number, PrintTime(starts, before, after)
        return self._last


def _first_stamp(window: LogWindow, indices: range) -> Timestamp | None:
    return next(filter(None, (window[at].stamp for at in indices)), None)


def dump(window: LogWindow, index: int) -> tuple[str, ...]:
    """A TMA descriptor's fields. FlashInfer prints them after the error, and CUTLASS before it."""
    after = range(index + 1, min(index + DUMP_LINES // 2, len(window)))
    before = range(max(index - DUMP_LINES, 0), index)
    for lines, mark in ((after, "Stride:"), (before, "globalStrides")):
        bodies = tuple(window[at].body[:300] for at in lines)
        if any(body.startswith(mark) for body in bodies):
            return bodies
    return ()


def root_cause_rank(window: LogWindow, index: int, otherwise: int | None) -> int | None:
    """The rank that torchrun's summary gives for the exit code at `index`."""
    above = "\n".join(window[at].body for at in range(max(index - 5, 0), index + 1))
    found = re.search(r"(?s)first observed failure.*\nrank +: (\d{1,4}) .*\nexitcode +: -", above)
    return int(found[1]) if found else otherwise


def mpi_rank(line: LogLine) -> int | None:
    """The rank that TensorRT-LLM prints as its own. Other ranks in a message may be peers."""
    found = re.search(
        r"(?:\] \[RANK|Failed to initialize executor on rank) (\d{1,4})[\]:]", line.text
    )
    return int(found[1]) if found else None


def global_rank(line: LogLine, otherwise: int | None) -> int | None:
    """The rank in DeepEP's `Global rank:` line."""
    found = _GLOBAL_RANK.search(line.text)
    return int(found[1]) if found else otherwise


def global_rank_before(window: LogWindow, index: int, line: LogLine) -> int | None:
    """The rank in DeepEP's `Global rank:` line above a host timeout, if there is only one."""
    near = (window[at] for at in range(max(index - 400, 0), index))
    texts = [other.body for other in near if other.writer == line.writer]
    ranks = set(_GLOBAL_RANK.findall("\n".join(texts)))
    return int(ranks.pop()) if len(ranks) == 1 else None

"""What the lines around a message add to it."""

import re
from bisect import bisect_right

from stress.triage.evidence import Moment
from stress.triage.lines import Line, Stamp
from stress.triage.pages import Page

DUMP_LINES = 14
STAMP_LINES = 12

_STARTS = (b"startup complete", b"fired up and ready", b"server_args=", b"non-default args")


class Timeline:
    """Places one file's DeepEP timeouts, which a kernel prints with no time."""

    def __init__(self) -> None:
        self._number = 0
        self._last: Moment | None = None

    def moment(self, page: Page, index: int) -> Moment:
        number, last = page.numbers[index], self._last
        starts, adjacent = (last.starts, number - self._number < 2) if last else (0, False)
        if last and not adjacent:
            skipped = b"\n".join(page.raw[bisect_right(page.numbers, self._number) : index])
            starts += any(mark in skipped for mark in _STARTS)
        if last and adjacent and page[index].stamp is None:
            ahead = min(index + STAMP_LINES, len(page) - 1)
            before, after = last.before, last.after or page[ahead].stamp
        else:
            before = _first_stamp(page, range(index, max(index - STAMP_LINES, -1), -1))
            after = _first_stamp(page, range(index, min(index + STAMP_LINES + 1, len(page))))
        if before and after and before.lead_over(after) < 0:
            before = after = None  # another log was pasted here
        self._number, self._last = number, Moment(starts, before, after)
        return self._last


def _first_stamp(page: Page, indices: range) -> Stamp | None:
    return next(filter(None, (page[at].stamp for at in indices)), None)


def dump(page: Page, index: int) -> tuple[str, ...]:
    """FlashInfer prints a descriptor's fields after the error, and CUTLASS before it."""
    after = range(index + 1, min(index + DUMP_LINES // 2, len(page)))
    before = range(max(index - DUMP_LINES, 0), index)
    for lines, mark in ((after, "Stride:"), (before, "globalStrides")):
        bodies = tuple(page[at].body[:300] for at in lines)
        if any(body.startswith(mark) for body in bodies):
            return bodies
    return ()


def root_cause_rank(page: Page, index: int, otherwise: int | None) -> int | None:
    """The rank that torchrun's summary gives for the exit code at `index`."""
    above = "\n".join(page[at].body for at in range(max(index - 5, 0), index + 1))
    found = re.search(r"(?s)first observed failure.*\nrank +: (\d{1,4}) .*\nexitcode +: -", above)
    return int(found[1]) if found else otherwise


def global_rank_before(page: Page, index: int, line: Line) -> int | None:
    """DeepEP's own line before a host timeout, if no other rank's could be mistaken for it."""
    near = (page[at] for at in range(max(index - 400, 0), index))
    texts = [other.body for other in near if other.writer == line.writer]
    ranks = set(re.findall(r"Global rank: (\d{1,4}), num_recv", "\n".join(texts)))
    return int(ranks.pop()) if len(ranks) == 1 else None

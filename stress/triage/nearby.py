"""What the lines around a message add to it."""

import re

from stress.triage.lines import Line
from stress.triage.pages import Page

DUMP_LINES = 14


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

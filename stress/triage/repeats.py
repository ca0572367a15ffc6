"""Counts the lines that say nothing new, so that a flood of one message is not all read."""

import re

from stress.triage.evidence import Event

# Enough to meet a message in each of the contexts that can change its meaning.
READS_OF_A_SHAPE = 50
MAX_SHAPES = 50_000

_DIGITS = b"0123456789"
# The numbers that tell one process, or one failure, from another.
_TELLING = re.compile(
    rb"(?:ank[s =]{0,2}|pid=|P|status[=: ]{1,2}|error |code:? -?|ignal "
    rb"|\[\d{1,5},|pod/\S{1,200}?)\d+"
)
_DECODED = re.compile(rb"DeepEP|NIXL-EP|Xid|xid|ECC|ecc|NCCL work|WorkNCCL|enqueued")
# In the lines that are decoded, all numbers tell but these. V2's `scale` lines need their tails.
_IDLE = re.compile(rb"(?:channel|head|tail|waiting|counter|expert_idx)[:= ]{1,3}\d+|:\d\d:[\d.]+")


def shape_of(line: bytes) -> int:
    """Equal for lines that differ only in numbers that triage has no use for."""
    if _DECODED.search(line):
        return hash(line if b"scale" in line else _IDLE.sub(b"", line))
    return hash((line.translate(None, _DIGITS), *_TELLING.findall(line)))


class Repeats:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Event | None]] = {}

    def count(self, shape: int) -> bool:
        """Whether a line of this shape can go unread. If so, it is added to its event's count."""
        reads, event = self._seen.get(shape, (0, None))
        if reads >= READS_OF_A_SHAPE and event:
            event.count += 1
        return reads >= READS_OF_A_SHAPE

    def note(self, shape: int, event: Event | None) -> None:
        if len(self._seen) >= MAX_SHAPES:
            self._seen.clear()
        self._seen[shape] = (self._seen.get(shape, (0, None))[0] + 1, event)

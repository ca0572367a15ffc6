"""Counts repeats of a message without parsing them, so that a flood of one message is fast."""

import re

from stress.triage.decode.evidence import LogEvent

# Enough to meet a message in each of the contexts that can change its meaning.
READS_PER_FINGERPRINT = 50
MAX_FINGERPRINTS = 50_000

_DIGITS = b"0123456789"
# The numbers that tell one process, or one failure, from another.
_IDENTIFYING = re.compile(
    rb"(?:ank[s =:]{0,2}|ANK |pid=|P|status[=: ]{1,2}|error |code:? -?|ignal "
    rb"|\[\d{1,5},|pod/\S{1,200}?)\d+"
)
_DECODED = re.compile(
    rb"DeepEP|EP [tcsfN]|timed out [wrd]|Xid|xid|ECC|ecc|NCCL work|WorkNCCL|enqueued"
)
# In decoded lines every number matters except these. V2's `scale` lines need even these.
# Starting at the separator and looking back is several times faster than starting at the name.
_UNUSED = re.compile(
    rb"[:=x](?:(?<=channel.)|(?<=head.)|(?<=tail.)|(?<=waiting.)|(?<=counter.)|(?<=expert_idx)"
    rb"|(?<= ch:)|(?<=nvl_[ht]:)|(?<=:)\d\d:) ?[\d.]+"
)


def fingerprint(line: bytes) -> int:
    """A hash that is equal for lines that differ only in numbers that triage does not use."""
    if _DECODED.search(line):
        return hash(line if b"scale" in line else _UNUSED.sub(b"", line))
    return hash((line.translate(None, _DIGITS), *_IDENTIFYING.findall(line)))


class Repeats:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, LogEvent | None]] = {}

    def count(self, key: int) -> tuple[bool, LogEvent | None]:
        """Whether a line with this fingerprint can be skipped, and if so its event, counted up."""
        reads, event = self._seen.get(key, (0, None))
        if reads >= READS_PER_FINGERPRINT and event:
            event.count += 1
        return reads >= READS_PER_FINGERPRINT, event

    def note(self, key: int, event: LogEvent | None) -> None:
        if len(self._seen) >= MAX_FINGERPRINTS:
            self._seen.clear()
        self._seen[key] = (self._seen.get(key, (0, None))[0] + 1, event)

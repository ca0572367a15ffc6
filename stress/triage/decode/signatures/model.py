"""A log signature is one row of the table of known messages.

Lines and signatures are compared in lower case with no white space, so a hard wrap, or one
version's `NET/IB :` against another's `NET/IB:`, makes no difference.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache

from stress.kinds import FailureKind, Phase


class MessageRole(Enum):
    """How likely a message is to be the first cause, likeliest first. See `first_cause.py`."""

    HARDWARE = auto()  # the driver names a broken part
    FAULT = auto()  # the printer itself did something wrong
    CRASH = auto()  # an exception that no signature knows ended a worker
    RELAY = auto()  # an error that may only be reporting an earlier one on the same GPU
    LINK = auto()  # a path failed, which a dead peer also causes
    WAIT = auto()  # the printer gave up on others
    DEATH = auto()  # a process was killed or crashed
    FRAMED = auto()  # a library's error line, known only by its format and its source file
    PEER_LOST = auto()  # the other end went away
    STRAY = auto()  # an exception that no signature knows, and that may have been handled
    AFTERMATH = auto()  # a supervisor's summary, printed whatever the cause
    WARNING = auto()  # a transport's complaint that no other row knows, and that may be harmless
    HINT = auto()  # healthy runs print it too: it counts only beside a failure


@dataclass(frozen=True)
class LogSignature:
    """A line matches if it holds one of `cues`, matches `needs` and does not match `unless`.

    Cues are literals. `needs` and `unless` are verbose regular expressions, and every repeat in
    them is bounded, which keeps matching linear.
    """

    name: str
    kind: FailureKind
    role: MessageRole
    cues: tuple[str, ...]
    needs: str = ""
    unless: str = ""
    phase: Phase = Phase.UNKNOWN

    def accepts(self, squeezed: str) -> bool:
        """Whether a line that holds one of the cues meets the other conditions."""
        if self.needs and not _compiled(self.needs).search(squeezed):
            return False
        return not (self.unless and _compiled(self.unless).search(squeezed))

    def as_hint(self) -> "LogSignature":
        """The same message, no longer counted as a failure."""
        return replace(self, role=MessageRole.HINT)


def squeeze(text: str) -> str:
    return "".join(text.lower().split())


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.VERBOSE)

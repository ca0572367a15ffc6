"""The result of comparing ranks' stacks. The field names are those of `snapshot --json`."""

from dataclasses import dataclass

from stress.analysis.stacks_places import Activity
from stress.kinds import Phase, Word


class Motion(Word):
    MOVING = "moving"
    IDLE = "idle"
    STALLED = "stalled"
    UNKNOWN = "unknown"


class Reason(Word):
    """What sets the awaited ranks apart."""

    STOPPED = "stopped"
    ENDED = "ended"
    OWN_CODE = "own_code"
    COMPILING = "compiling"
    IDLE = "idle"
    SKIPPED_FORWARD = "skipped_forward"
    OTHER_COLLECTIVE = "other_collective"
    DEVICE = "device"


class Doubt(Word):
    """Why the motion is unknown."""

    NO_STACKS = "no_stacks"
    NOBODY_WAITS = "nobody_waits"
    WAITS_WAKE = "waits_wake"
    AWAITS_INPUT = "awaits_input"


@dataclass(frozen=True)
class Position:
    """The ranks that were last seen in one place."""

    ranks: list[int]
    processes: list[str]
    activity: Activity
    where: str


@dataclass(frozen=True)
class StackFinding:
    motion: Motion
    reason: Reason | None
    is_proven: bool
    """False if `motion` rests on pasted dumps alone, which only show what a hang would be like."""
    culprits: list[int]
    """The awaited ranks, if the stacks also show that they are not victims themselves."""
    awaited: list[int]
    waiting: list[int]
    phase: Phase
    """Where most of the waiting ranks stand."""
    positions: list[Position]
    """The most crowded comes first."""
    samples: int
    summary: str
    caveats: list[str]

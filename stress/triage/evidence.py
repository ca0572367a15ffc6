"""What a scan keeps of a log. Its size is bounded, however long the log is."""

from dataclasses import dataclass, field

from stress.kinds import FailureKind, Phase
from stress.triage.deepep import Timeout
from stress.triage.job import Job
from stress.triage.lines import Stamp, Worker
from stress.triage.signatures import Role, Signature

MAX_EVENTS = 20_000
MAX_TIMEOUTS = 50_000
MAX_MESSAGE_CHARS = 600


@dataclass
class Event:
    """The first line with one signature from one process, and how many more there were."""

    signature: Signature
    file: str
    line: int
    message: str
    phase: Phase = Phase.UNKNOWN
    rank: int | None = None
    engine: int | None = None
    writer: str = ""
    place: str = ""
    stamp: Stamp | None = None
    mentioned: bool = False  # in prose or source code, rather than printed
    bare: bool = False  # with no prefix and no traceback, as a report's title quotes it
    quiet: bool = False  # logged below the level of an error
    count: int = 1
    dump: tuple[str, ...] = ()  # the lines around it, for the messages that come with a dump
    worker: Worker | None = None

    @property
    def kind(self) -> FailureKind:
        return self.signature.kind

    @property
    def role(self) -> Role:
        return self.signature.role


@dataclass(frozen=True)
class Moment:
    """When a line with no time of its own was printed."""

    starts: int  # how often its file shows a server starting between the timeouts up to it
    before: Stamp | None
    after: Stamp | None


@dataclass(frozen=True)
class Sighting:
    """A DeepEP timeout line, and what its prefix says of the printer."""

    timeout: Timeout
    file: str
    line: int
    place: str
    rank: int | None
    worker: Worker | None = None
    moment: Moment | None = None


@dataclass(frozen=True)
class Collective:
    """Where NCCL's watchdog says that a rank is in one process group."""

    rank: int
    group_rank: int
    group: str | None
    file: str
    line: int
    # The collective that timed out. None in a line that gives only the counters.
    sequence: int | None = None
    operation: str = ""
    sizes: tuple[int, int] | None = None
    enqueued: int | None = None
    is_global: bool = True  # False if `rank` only counts within a part of the job
    unique_group: bool = False  # `group` is the same name on all of its ranks, and on no others
    worker: Worker | None = None


@dataclass
class Evidence:
    events: dict[tuple[object, ...], Event] = field(default_factory=dict)
    timeouts: dict[tuple[object, ...], Sighting] = field(default_factory=dict)
    collectives: dict[tuple[object, ...], Collective] = field(default_factory=dict)
    signatures: set[tuple[str, bool]] = field(default_factory=set)  # of `events`: name, mentioned
    job: Job = field(default_factory=Job)
    files: list[str] = field(default_factory=list)
    whole_ranks: set[int] = field(default_factory=set)  # whose output has a file of its own
    unread: list[str] = field(default_factory=list)
    size_bytes: int = 0
    folded_by_ray: bool = False
    overflowed: bool = False
    unplaced_workers: bool = False  # some of vLLM's, whose DP replica the logs do not show

    @property
    def complete(self) -> bool:
        """Whether a rank's silence may mean something."""
        return not (self.folded_by_ray or self.overflowed)

"""What a scan keeps of the logs. Its size is bounded, however long they are."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from stress.deployment.settings import JobSettings
from stress.kinds import FailureKind, Phase
from stress.triage.decode.ep_timeouts import EPTimeout
from stress.triage.decode.signatures.model import LogSignature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.read.lines import Timestamp, VllmWorker

if TYPE_CHECKING:
    from stress.analysis.stacks_text import ProcessSample

NEXT_TO_LINES = 8
MAX_EVENTS = 20_000
MAX_TIMEOUTS = 50_000
MAX_MESSAGE_CHARS = 600


@dataclass
class LogEvent:
    """The first line in which one process printed a message, and how often it printed it."""

    signature: LogSignature
    file: str
    line: int
    message: str
    phase: Phase = Phase.UNKNOWN
    rank: int | None = None
    engine: int | None = None
    writer: str = ""
    place: str = ""
    stamp: Timestamp | None = None
    mentioned: bool = False  # in prose or source code, rather than printed
    bare: bool = False  # with no prefix and no traceback, as a report's title quotes it
    quiet: bool = False  # logged below the level of an error
    count: int = 1
    dump: tuple[str, ...] = ()  # the lines around it, for the messages that come with a dump
    worker: VllmWorker | None = None

    @property
    def shows_no_cause(self) -> bool:
        """Whether it is only quoted, or says that something failed without saying why."""
        vague = (Role.STRAY, Role.AFTERMATH, Role.WARNING)
        return self.mentioned or self.role in vague

    @property
    def kind(self) -> FailureKind:
        return self.signature.kind

    @property
    def role(self) -> Role:
        return self.signature.role


@dataclass(frozen=True)
class PrintTime:
    """When a line without a timestamp was printed, as far as the lines around it show."""

    starts: int  # how many server starts lie between the file's first timeout and this one
    before: Timestamp | None
    after: Timestamp | None


@dataclass(frozen=True)
class TimeoutLine:
    """An EP kernel's timeout line, with the rank and host that its prefix gives."""

    timeout: EPTimeout
    file: str
    line: int
    place: str
    rank: int | None
    worker: VllmWorker | None = None
    moment: PrintTime | None = None


@dataclass(frozen=True)
class WatchdogLine:
    """One rank's position in one process group, as PyTorch's NCCL watchdog reports it."""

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
    worker: VllmWorker | None = None


class CutTraceback(NamedTuple):
    """A line of a traceback whose error is not in the log."""

    file: str
    line: int
    writer: str


@dataclass
class LogEvidence:
    events: dict[tuple[object, ...], LogEvent] = field(default_factory=dict)
    timeouts: dict[tuple[object, ...], TimeoutLine] = field(default_factory=dict)
    collectives: dict[tuple[object, ...], WatchdogLine] = field(default_factory=dict)
    signatures: set[tuple[str, bool]] = field(default_factory=set)  # of `events`: name, mentioned
    job: JobSettings = field(default_factory=JobSettings)
    versions: dict[str, list[str]] = field(default_factory=dict)  # by distribution
    starts: dict[str, list[int]] = field(default_factory=dict)  # by file, where a server starts
    # The engines' warnings that were repeated until their log ended.
    unanswered: list[LogEvent] = field(default_factory=list)
    symptoms: list[LogEvent] = field(default_factory=list)  # as the authors of reports word them
    recovered: set[str] = field(default_factory=set)  # files in which progress followed them all
    stacks: dict[str, list["ProcessSample"]] = field(default_factory=dict)  # by file
    files: list[str] = field(default_factory=list)
    ranks_with_own_file: set[int] = field(default_factory=set)
    unread: list[str] = field(default_factory=list)
    cut_tracebacks: list[CutTraceback] = field(default_factory=list)
    # The last line of each file that ends in a digit, where a number may have been cut short.
    open_ends: set[tuple[str, int]] = field(default_factory=set)
    size_bytes: int = 0
    truncated: bool = False  # a file starts inside a traceback, or could be read only in part
    folded_by_ray: bool = False
    uses_uccl: bool = False
    overflowed: bool = False
    unplaced_workers: bool = False  # the logs do not show some vLLM workers' DP replica

    @property
    def complete(self) -> bool:
        """Whether nothing shows that lines were lost. An excerpt with clean edges passes too."""
        return not (self.folded_by_ray or self.overflowed or self.truncated or self.cut_tracebacks)

    def cut_traceback_of(self, event: LogEvent) -> CutTraceback | None:
        """The traceback that the event's process began near it, if its error is missing."""
        own = (c for c in self.cut_tracebacks if (c.file, c.writer) == (event.file, event.writer))
        return next((cut for cut in own if abs(cut.line - event.line) <= NEXT_TO_LINES), None)

"""The words that runs, logs and verdicts share. Each enumeration may grow; none is renamed."""

from enum import Enum, IntEnum


class Word(str, Enum):
    """An enumeration whose members print and serialise as their values."""

    def __str__(self) -> str:
        return str(self.value)


class FailureKind(Word):
    STALL = "stall"
    EP_TIMEOUT = "ep_timeout"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    EP_ASSERTION = "ep_assertion"
    TRANSPORT_INIT = "transport_init"
    NETWORK_ERROR = "network_error"
    LAUNCH_FAILURE = "launch_failure"
    ILLEGAL_ADDRESS = "illegal_address"
    DEVICE_ASSERT = "device_assert"
    CUBLAS_FAILURE = "cublas_failure"
    TMA_DESCRIPTOR = "tma_descriptor"
    GRAPH_CAPTURE = "graph_capture"
    DP_BATCH_MISMATCH = "dp_batch_mismatch"
    OUT_OF_MEMORY = "out_of_memory"
    HARDWARE = "hardware"
    PROCESS_DIED = "process_died"
    WRONG_RESULT = "wrong_result"
    # A server failed a request, and neither its processes nor its log show why.
    REQUEST_FAILED = "request_failed"
    UNKNOWN = "unknown"


class Phase(Word):
    INIT = "init"
    WARMUP = "warmup"
    GRAPH_CAPTURE = "graph_capture"
    GRAPH_REPLAY = "graph_replay"
    IDLE = "idle"
    REBALANCE = "rebalance"
    SYNC = "sync"
    ATTENTION = "attention"
    DISPATCH = "dispatch"
    EXPERTS = "experts"
    SIDE_TRAFFIC = "side_traffic"
    COMBINE = "combine"
    # Only logs and servers have these.
    PREFILL = "prefill"
    DECODE = "decode"
    DUMMY_BATCH = "dummy_batch"
    UNKNOWN = "unknown"


class Outcome(Word):
    """What happened, whatever was expected."""

    CLEAN = "clean"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    NOT_STARTED = "not_started"


class Ending(Word):
    """How a request to a server really ended."""

    COMPLETED = "completed"
    # The client closed the stream, as the scenario asked.
    CANCELLED = "cancelled"
    # HTTP 4xx, and HTTP 5xx.
    REJECTED = "rejected"
    ERROR = "error"
    # These three come under HTTP 200: an error in the stream, too few tokens, or something else.
    ERROR_EVENT = "error_event"
    TRUNCATED = "truncated"
    MALFORMED = "malformed"
    # The connection was refused or broke.
    DISCONNECTED = "disconnected"
    # It was still open when epstress gave up on a server that sent nothing.
    HUNG = "hung"
    # It was still open, or not yet due, when the run ended for another reason.
    STOPPED = "stopped"
    WITHDRAWN = "withdrawn"
    # The client's own host could not send it.
    UNSENT = "unsent"

    @property
    def is_silent_failure(self) -> bool:
        return self in (Ending.ERROR_EVENT, Ending.TRUNCATED, Ending.MALFORMED)

    @property
    def is_failure(self) -> bool:
        return self.is_silent_failure or self in (Ending.ERROR, Ending.DISCONNECTED)


# A `mismatch`: no row was found wrong, but dispatch reported a wrong count of rows.
MISCOUNTED = "miscounted"


class CulpritKind(Word):
    RANK = "rank"
    NODE = "node"
    LINK = "link"
    # The library or engine failed, and every rank and link is shown to be sound.
    SOFTWARE = "software"
    UNKNOWN = "unknown"


class ExitCode(IntEnum):
    PASS = 0
    FAIL = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3
    BUG = 4


class Verdict(Word):
    """What happened, held against what the scenario expects."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode[self.name]

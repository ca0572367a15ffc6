"""The rows of each table. The Parquet schema, with each column's meaning, is made from these.

Times are seconds since the run began, on the driver's clock.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar

FORMAT = 1


def column(doc: str, unit: str | None = None, **default: Any) -> Any:
    """`unit` is for a quantity whose name does not end in it."""
    return field(metadata={"doc": doc, "unit": unit}, **default)


def optional(doc: str, unit: str | None = None) -> Any:
    return column(doc, unit, default=None)


@dataclass(frozen=True, kw_only=True)
class Record:
    table: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class RunRow(Record):
    """One row, rewritten as the run goes on."""

    table = "runs"
    name: str = column("The scenario's name")
    started_at: datetime = column("When the run began")
    duration_s: float = column("How long it has taken, in seconds")
    verdict: str = column("pass, fail or inconclusive")
    outcome: str = column("clean, failed, interrupted or not_started")
    reason: str = column("Why the verdict is what it is")
    backend: str = column("The back end that ran")
    transport: str = column("What carried the rows")
    nodes: int = column("Nodes in the scenario", "nodes")
    ranks: int = column("Ranks in the scenario", "ranks")
    hosts: int = column("Real hosts that ran ranks", "hosts")
    gpus: int = column("Real GPUs that ran ranks", "GPUs")
    shared_gpus: bool = column("Whether ranks were time-sliced on a GPU, which voids the timings")
    seed: int = column("The scenario's seed")
    steps_completed: int = column("The minimum over ranks", "steps")
    failure_kind: str | None = optional("The kind of the first cause")
    culprit_kind: str | None = optional("rank, node, link, software or unknown")
    culprit_ranks: list[int] = column("The ranks blamed", default_factory=list)
    culprit_nodes: list[int] = column("The nodes blamed, or those ranks'", default_factory=list)
    labels: dict[str, str] = column("From --label", default_factory=dict)
    epstress_version: str = column("The version that wrote the run")


@dataclass(frozen=True, kw_only=True)
class RankRow(Record):
    """One row for each rank, rewritten as more is known."""

    table = "ranks"
    rank: int = column("The global rank")
    node: int = column("Its node")
    local_rank: int = column("Its index within the node, which is its rail")
    host: str | None = optional("The host's name")
    kubernetes_node: str | None = optional("The Kubernetes node under that host")
    nvlink_domain: str | None = optional("Its NVLink domain: as NVML names it, or else a number")
    nic: str | None = optional("The RDMA port nearest to its GPU, or else the data interface")
    pid: int | None = optional("Its process id on that host")
    gpu_uuid: str | None = optional("Its GPU's UUID")
    gpu_name: str | None = optional("Its GPU's model")
    versions: dict[str, str] = column("The libraries that it loaded", default_factory=dict)
    libraries: list[str] = column("Their files, as mapped", default_factory=list)
    env: dict[str, str] = column("Its environment after init, less secrets", default_factory=dict)
    steps_completed: int = column("Steps that it finished", "steps", default=0)
    checked_batches: int = column("Batches that went through every check", "batches", default=0)
    marker_overruns: int = column("Markers overwritten before they were read", "markers", default=0)
    exit_code: int | None = optional("If it ended by itself; negative for a signal")
    clock_offset_s: float | None = optional("Its host's monotonic clock less the driver's, seconds")
    clock_error_s: float | None = optional("The bound on that offset's error, in seconds")


@dataclass(frozen=True, kw_only=True)
class PhaseRow(Record):
    """One call, or with detail 'summary' all calls of a phase in a window."""

    table = "phases"
    rank: int = column("The global rank")
    detail: str = column("summary, or why this call is kept singly: first, slowest or last")
    phase: str = column("The phase")
    step: int | None = optional("The step; of a summary, the last one")
    first_step: int | None = optional("The first step of a summary")
    layer: int | None = optional("The layer of a single call")
    microbatch: int | None = optional("Of a single call: 1 for the second batch of two_batch")
    enter_s: float = column("When the (first) call began, in seconds")
    exit_s: float | None = optional("When the (last) call ended, in seconds; null if it never did")
    count: int = column("Calls in this row", "calls", default=1)
    duration_s: float | None = optional("Their mean duration, in seconds")
    p50_s: float | None = optional("A summary's median duration, in seconds")
    p99_s: float | None = optional("A summary's 99th percentile duration, in seconds")
    max_s: float | None = optional("A summary's longest duration, in seconds")
    rows: float | None = optional("For experts: rows received per batch", "rows")
    clock: str = column("host, or device if the GPU's stream took the times")


@dataclass(frozen=True, kw_only=True)
class TrafficRow(Record):
    """What one rank received from another in a window, in checked steps."""

    table = "traffic"
    time_s: float = column("The end of the window, in seconds")
    src_rank: int = column("The rank that dispatched the rows")
    dst_rank: int = column("The rank whose experts they chose")
    link: str | None = optional("Where the two are: self, node, domain, rail or cross_rail")
    rows: int = column("Rows received and checked", "rows")
    dispatch_bytes: int = column("Their logical size from src_rank to dst_rank, in bytes")
    combine_bytes: int = column("Their logical size on the way back, in bytes")
    dispatch_wait_cycles: int | None = optional("GPU cycles that dst_rank waited for src_rank")
    combine_wait_cycles: int | None = optional("The same in combine, in GPU cycles")


@dataclass(frozen=True, kw_only=True)
class FaultRow(Record):
    """One event of one injected fault."""

    table = "faults"
    fault: int = column("Its index in the scenario's faults")
    kind: str = column("Its kind")
    event: str = column("armed, fired or undone")
    time_s: float = column("When, in seconds")
    rank: int | None = optional("The rank that it acts on")
    nodes: list[int] = column("The nodes that it acts on", default_factory=list)
    step: int | None = optional("The step that it is due in")
    layer: int | None = optional("The layer that it is due in")
    phase: str | None = optional("The phase that it is due before")


@dataclass(frozen=True, kw_only=True)
class FailureRow(Record):
    """One observation of something wrong. Rewritten once the first cause is known."""

    table = "failures"
    rank: int | None = optional("The observer; null for the driver")
    node: int | None = optional("The observer's node, or the node that was lost")
    kind: str = column("The failure kind")
    step: int | None = optional("The step; null before the first")
    layer: int | None = optional("The layer")
    phase: str | None = optional("The phase")
    message: str = column("What was seen, in the words of whoever saw it")
    first: bool = column("True for the first cause, false for its echoes", default=False)
    source: str = column(
        "watchdog, heartbeat, markers, exit, exception, output, check, request, nic or log"
    )
    time_s: float | None = optional("When, in seconds")
    awaited: list[int] = column("The ranks that the observer waited for", default_factory=list)
    operation: str | None = optional("With requests: the operation in which an error came up")
    buffer: str | None = optional(
        "Of wrong data: received, sent, expert_output, combined, side_received, side_sent, "
        "weights_received, weights_sent or loads"
    )
    mismatch: str | None = optional(
        "altered, stale, lost, doubled, misrouted, stale_map, unplanned, garbled or miscounted"
    )
    row: int | None = optional("The wrong row's index in that buffer")
    sender: int | None = optional("The rank that sent the wrong row")
    senders: list[int] = column("The ranks that may have sent it", default_factory=list)
    token: int | None = optional("The token's index on the rank that dispatched it")
    element: int | None = optional("The first wrong element of the row")
    bit: int | None = optional("If only one bit is wrong, its index in the row")
    file: str | None = optional("Of a log line: its file")
    line: int | None = optional("Of a log line: its number, from 1")


@dataclass(frozen=True, kw_only=True)
class NicRow(Record):
    """One NIC's totals since its driver loaded. A counter that it lacks is null."""

    table = "nics"
    time_s: float = column("When, in seconds")
    moment: str = column("before, during, failure or after")
    node: int = column("The node; of several on one host, the first")
    host: str = column("The host's name")
    nic: str = column("The port or interface; for nvlink, the GPU")
    kind: str = column("rdma, socket, ipoib, nvlink, or tcp for the host's TCP stack")
    sent_bytes: int | None = optional("Sent, in bytes")
    received_bytes: int | None = optional("Received, in bytes")
    retransmits: int | None = optional("Packets sent again", "packets")
    sequence_errors: int | None = optional("Packets out of order", "packets")
    congestion_notices: int | None = optional("CNPs sent and handled", "packets")
    pauses: int | None = optional(
        "Pause frames; on InfiniBand, ticks spent waiting for credit", "frames or ticks"
    )
    drops: int | None = optional("Packets discarded", "packets")
    link_errors: int | None = optional("Bad symbols and packets, and link resets", "events")
    raw: dict[str, int] = column("The driver's own; empty during the run", default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class XidRow(Record):
    """One error report of the NVIDIA driver."""

    table = "xids"
    time_s: float = column("When, in seconds; negative before the run")
    moment: str = column("When it was read: before, during, failure or after")
    node: int = column("The node; of several on one host, the first")
    host: str = column("The host's name")
    code: int = column("The Xid")
    gpu_uuid: str | None = optional("The GPU's UUID")
    pci: str | None = optional("The GPU's PCI address")
    source: str = column("kernel or nvml")
    message: str | None = optional("The kernel's line")


@dataclass(frozen=True, kw_only=True)
class QueueRow(Record):
    """One queue pair of the soft NIC that was used, with its totals when the run ended."""

    table = "queues"
    src_rank: int = column("The rank that posts to it")
    dst_rank: int = column("The rank that it leads to")
    qp: int = column("Its id among the queue pairs between the two")
    sent: int = column("Requests that completed", "requests")
    received: int = column("Those that arrived", "requests")
    sent_bytes: int = column("Their payload, in bytes")
    waiting: int = column("What was posted and not carried out", "ring slots")
    blocked_s: float = column("Its longest wait while no rank wrote a marker, in seconds")
    altered: bool = column("Whether the checksums of what was sent and what arrived differ")


@dataclass(frozen=True, kw_only=True)
class RequestRow(Record):
    """One request that was sent to a server."""

    table = "requests"
    request: int = column("Its number in the run")
    role: str = column("load, long_context, canary, or calibration for one before the load")
    dp_rank: int | None = optional("The DP rank that it was pinned to")
    prompt_tokens: int = column("The length of its prompt", "tokens")
    wanted_tokens: int = column("The length that it asked for", "tokens")
    output_tokens: int = column("What came; of a broken stream, its events", "tokens")
    due_s: float = column("When it was to be sent, in seconds")
    sent_s: float | None = optional("When it was sent, in seconds")
    end_s: float = column("When it ended, in seconds")
    ttft_s: float | None = optional("From its sending to its first token, in seconds")
    mean_gap_s: float | None = optional("The mean gap between its tokens, in seconds")
    max_gap_s: float | None = optional("The longest gap between two of them, in seconds")
    status: int | None = optional("Its HTTP status")
    ending: str = column("How it really ended, such as completed, error_event or hung")
    message: str | None = optional("What went wrong")
    distance: float | None = optional("Of a canary: how far it is from its reference", "nats")


@dataclass(frozen=True, kw_only=True)
class HealthRow(Record):
    """One check of a server's /health."""

    table = "health"
    time_s: float = column("When it was asked, in seconds")
    status: int | None = optional("The HTTP status; null if no answer came")
    latency_s: float = column("How long that took, in seconds")


TABLES: tuple[type[Record], ...] = (
    *(RunRow, RankRow, PhaseRow, TrafficRow, FaultRow, FailureRow),
    *(NicRow, XidRow, QueueRow, RequestRow, HealthRow),
)

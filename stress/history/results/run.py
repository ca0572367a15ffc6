"""The result of one run."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012

from typing import Any

from pydantic import Field

from stress.history.results import uncoded
from stress.history.results.base import FolderResult, ResultModel
from stress.history.results.server import ServerResult
from stress.kinds import Verdict, Word
from stress.scenario.topology import MAX_RANKS


class ReasonCode(Word):
    """What decided a run's verdict, where other code needs to know."""

    # The verdict is not final: the driver was still running when it wrote it.
    UNFINISHED = "unfinished"
    # A key of the scenario's `require` was seen to be false, or could not be proved.
    REQUIRE_HOSTS = "require.hosts"
    REQUIRE_GPUS = "require.gpus"
    REQUIRE_TRANSPORT = "require.transport"


class RunFailure(ResultModel):
    """A row of the `failures` table, without the columns that are empty."""

    kind: str
    step: int | None
    layer: int | None = None
    phase: str | None
    # In warm-up, the call that the rank was in.
    call: str | None = None
    message: str = ""
    source: str | None = None
    # The rank that saw it. None if the driver did.
    rank: int | None = None
    awaited: list[int] = []
    operation: str | None = None
    # These describe wrong data.
    buffer: str | None = None
    mismatch: str | None = None
    row: int | None = None
    sender: int | None = None
    senders: list[int] = []
    token: int | None = None
    element: int | None = None
    bit: int | None = None
    detected_after_s: float


class BlamedMachine(ResultModel):
    node: int
    host: str | None
    kubernetes_node: str | None
    gpu_uuids: list[str]
    nics: list[str]


class RunCulprit(ResultModel):
    kind: str
    ranks: list[int]
    nodes: list[int]
    # Only if the kind is `unknown` or `software`.
    suspects: list[int] = []
    # Only if the kind is `link`.
    link_kinds: list[str] = []
    hosts: list[str] = []
    kubernetes_nodes: list[str] = []
    gpu_uuids: list[str] = []
    nics: list[str] = []
    machines: list[BlamedMachine] = []
    evidence: list[str] = []


class RerunResult(ResultModel):
    """What a second run, with a sync after each operation, showed of a CUDA error."""

    operation: str | None
    kind: str | None
    rank: int | None
    message: str
    path: str | None


class SurvivalResult(ResultModel):
    """How the other ranks went on after some were lost."""

    lost: list[int]
    masked: list[int]
    steps_completed: int
    problem: str | None


class SoftNicTotals(ResultModel):
    holds: int
    passes: int
    requests: int
    sent_bytes: int
    lost_requests: int
    altered_queues: int
    # Whom blame names from only the evidence that a real cluster has.
    culprit_without_queues: RunCulprit | None


class CheckCounts(ResultModel):
    # One step in this many was checked.
    every: int
    batches: int = 0
    rows: int


class DeadlineInForce(ResultModel):
    """The deadline under which a failure came, or else the last one of the run."""

    # Its key in `deadlines`.
    key: str
    seconds: float
    # Whether `auto` chose it. The rest is set only then.
    auto: bool = False
    basis: str | None = None
    # The time with no progress that did not count, as when the ranks waited for a core.
    excused_s: float = 0.0
    # The largest share of its deadline that a pause of this run has used.
    closest: float | None = None


class FaultStatus(ResultModel):
    kind: str
    fired: bool


class RunSpeed(ResultModel):
    """Means over ranks. A figure that was not measured is left out."""

    shared_gpu: bool
    clock: str | None = None
    steps_per_s: float
    dispatch_us: float | None = None
    dispatch_gb_per_s: float | None = None
    dispatch_rdma_gb_per_s: float | None = None
    combine_us: float | None = None
    combine_gb_per_s: float | None = None
    combine_rdma_gb_per_s: float | None = None


class PlacedNode(ResultModel):
    node: int | None = None
    host: str
    kubernetes_node: str | None = None
    address: str | None = None
    interface: str | None = None
    nvlink_domain: str | None = None


class SeenXid(ResultModel):
    time_s: float | None
    node: int | None
    host: str | None
    code: int
    gpu_uuid: str | None
    pci: str | None


class TroubledNic(ResultModel):
    node: int
    host: str | None
    nic: str
    # How much each error counter rose during the run.
    gained: dict[str, int]


class HardwareFindings(ResultModel):
    xids_readable: bool = False
    xids: list[SeenXid]
    # Those of the hosts' GPUs that the run did not use.
    other_xids: list[SeenXid] = []
    nics: list[TroubledNic]


class RunResult(FolderResult):
    """A run's `verdict.json`."""

    # None if no `ReasonCode` applies.
    reason_code: str | None = None
    name: str
    reproduction: str | None = None
    outcome: str
    backend: str
    transport: str
    transport_evidence: str | None = None
    nodes: int = Field(gt=0)
    ranks: int = Field(gt=0, le=MAX_RANKS)
    hosts: int
    gpus: int
    shared_gpus: bool
    steps_completed: int
    # The first cause.
    failure: RunFailure | None
    culprit: RunCulprit | None
    # Whether a fault that can cause the failure had fired.
    injected: bool = False
    consequences: list[str] = []
    # Wrong data that was seen beside the failure that a fault caused.
    wrong_data: RunFailure | None = None
    stragglers: list[int] = []
    slow_links: list[list[int]] = []
    slow_evidence: list[str] = []
    loaded: list[int] = []
    load_evidence: list[str] = []
    rerun: RerunResult | None = None
    survival: SurvivalResult | None = None
    soft_nic: SoftNicTotals | None = None
    # Only if the scenario has a server.
    server: ServerResult | None = None
    checks: CheckCounts
    faults: list[FaultStatus] = []
    # A sentence for each fault that could not be undone. `warnings` has them too.
    stuck_faults: list[str] = []
    # None if the ranks did not start, and for a server.
    deadline: DeadlineInForce | None = None
    speed: RunSpeed | None = None
    placement: list[PlacedNode] = []
    hardware: HardwareFindings = Field(default_factory=lambda: HardwareFindings(xids=[], nics=[]))
    seed: int = 0
    labels: dict[str, str] = {}
    # ISO 8601 in UTC.
    started_at: str = ""
    ray_up_s: float | None = None
    first_step_s: float | None = None
    duration_s: float = 0.0
    replay: str
    epstress_version: str | None = None

    def model_post_init(self, _context: Any) -> None:
        """Work out the codes that an earlier release did not store. They stay out of the JSON."""
        if "reason_code" not in self.model_fields_set:
            vars(self)["reason_code"] = uncoded.reason_code(self.reason)
        if "stuck_faults" not in self.model_fields_set:
            vars(self)["stuck_faults"] = uncoded.stuck_faults(self.warnings)

    @property
    def broke_a_requirement(self) -> bool:
        is_required = (self.reason_code or "").startswith("require.")
        return is_required and self.verdict is Verdict.FAIL

    @property
    def contradiction(self) -> str | None:
        """Why these fields cannot all be true, which shows that the file was damaged."""
        if self.ranks % self.nodes:
            return "the ranks do not divide among the nodes"
        if (self.failure is None) != (self.culprit is None):
            return "a failure and a culprit must come together"
        return None

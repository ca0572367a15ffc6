"""The result of `snapshot`. Its JSON also has the fields of `triage`."""

from stress.history.results.base import FolderResult, ResultModel

STACKS_NAME = "stacks.txt"


class StoredPosition(ResultModel):
    """The stored form of `stress.analysis.stacks_findings.Position`."""

    ranks: list[int]
    processes: list[str]
    activity: str
    where: str


class StoredGpu(ResultModel):
    """Each list has the reading before the samples and the one after them."""

    index: int
    utilization_percent: list[int | None]
    memory_used_bytes: list[int | None]
    power_w: list[int | None]


class StoredNic(ResultModel):
    nic: str
    kind: str
    # What each counter gained during the samples.
    counters: dict[str, int]


class StoredHost(ResultModel):
    host: str
    processes: int
    gpus: list[StoredGpu]
    nics: list[StoredNic]


class SnapshotResult(FolderResult):
    type: str
    # `moving`, `idle`, `stalled` or `unknown`.
    motion: str
    # The awaited ranks, if the stacks also show that they are not victims themselves.
    culprits: list[int]
    # What sets the awaited ranks apart: a `stress.analysis.stacks_findings.Reason`.
    difference: str | None
    positions: list[StoredPosition]
    samples: int
    duration_s: float
    hosts: list[StoredHost]
    # By host, why it gave no answer.
    silent_hosts: dict[str, str]

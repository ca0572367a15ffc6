"""The result of `isolate`."""

from stress.history.results.base import FolderResult, ResultModel


class IsolateFinding(ResultModel):
    # `node` or `link`.
    kind: str
    # The places of its hosts in the result's `hosts`.
    nodes: list[int]
    hosts: list[str]
    kubernetes_nodes: list[str | None]
    reason: str


class IsolateTrial(ResultModel):
    """The stored form of a run on one host or on two."""

    hosts: list[str]
    # None if the run did not start or was stopped.
    passed: bool | None
    step_s: float | None
    link: str
    reason: str
    path: str | None
    attempt: int


class IsolateResult(FolderResult):
    """`isolate.json`."""

    finished: bool
    injected: bool = False
    backend: str
    # Why it took that back end.
    backend_reason: str | None = None
    # What the RDMA probe cleared. None if there is no RDMA port, or only one host.
    rdma_probe: str | None = None
    hosts: list[str]
    drain: list[IsolateFinding]
    # Seen to be bad, but not every time, or with no good host to hold it against.
    suspects: list[IsolateFinding]
    untested: list[IsolateFinding]
    pairs_tested: int
    pairs_possible: int
    trials: list[IsolateTrial]

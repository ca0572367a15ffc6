"""What agents and the driver tell each other."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stress.history.records import FailureRow, Record
from stress.markers.gaps import StepGap
from stress.markers.status import RankStatus
from stress.targets.server_reports import ServerStatus


@dataclass(frozen=True, kw_only=True)
class NodeInfo:
    version: str
    host: str
    # Containers and lab nodes on one kernel have their own names, but are one real host.
    boot_id: str
    # Where other nodes reach this one, and the interface that has that address.
    address: str
    interface: str | None
    # What Ray gave the agent, as CUDA_VISIBLE_DEVICES has it.
    visible_gpus: str | None


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How a node's fork server is started. The server is kept while this stays the same."""

    # The scenario's, over everything else.
    env: dict[str, str]
    # Only where the variable is not set.
    defaults: dict[str, str]
    # With embedded Ray: the driver's environment, module path and folder, in place of the agent's.
    base_env: dict[str, str] | None = None
    path: list[str] | None = None
    folder: str | None = None
    # The socket of a process that was started in just this way, and forks servers.
    factory: str | None = None


def interface_defaults(interface: str | None) -> dict[str, str]:
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME")
    return dict.fromkeys(names, interface) if interface else {}


@dataclass(frozen=True, kw_only=True)
class Arrivals:
    """What a rank had from its peers in the window that ends at `time_s`."""

    time_s: float
    peers: NDArray[np.int64]
    rows: NDArray[np.int64]
    # [2, peers]: GPU cycles spent waiting in dispatch and in combine, if the library counts them.
    waits: NDArray[np.int64] | None


@dataclass(kw_only=True)
class RankReport:
    status: RankStatus
    # Rows of `phases` and `faults`.
    rows: list[Record] = field(default_factory=list)
    arrivals: Arrivals | None = None
    observations: list[FailureRow] = field(default_factory=list)
    # Fields of its row in `ranks`.
    facts: dict[str, Any] = field(default_factory=dict)
    output: str = ""
    # Its latest spans, the open ones too, with times in nanoseconds since the run began.
    recent: NDArray[np.int64] | None = None


@dataclass(frozen=True, kw_only=True)
class NodeTiming:
    """What `deadlines.step: auto` needs to know of a node."""

    # When any of its ranks last made progress. It stays exactly the same until the next.
    progress_s: float
    # The time since then, and the part of that in which they could have made more.
    idle_s: float
    counted_s: float
    # Steps that its ranks have completed since the last report.
    gaps: tuple[StepGap, ...] = ()
    # Whether a rank's GPU is running a batch of a size that it has not run before.
    has_a_new_shape: bool = False


@dataclass(kw_only=True)
class NodeReport:
    node: int
    time_s: float
    ranks: list[RankReport]
    server: ServerStatus | None = None
    timing: NodeTiming | None = None
    # What this node lacks.
    cannot_start: str | None = None
    # The agent had heard nothing from the driver for too long, and has ended its ranks.
    abandoned: bool = False

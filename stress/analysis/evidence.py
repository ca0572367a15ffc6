"""What blame may look at. It holds neither the scenario's faults nor what the scenario expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stress.analysis.rdma_paths import RdmaSurvey
from stress.analysis.server_evidence import ServerEvidence
from stress.history.records import FailureRow
from stress.kinds import CulpritKind
from stress.machine.probe import Probe
from stress.markers.position import Schedule
from stress.markers.status import RankStatus
from stress.softnic.counters import Counters


@dataclass(frozen=True, kw_only=True)
class NetworkPath:
    """A way by which the ranks of one node reach another, or their own."""

    source: int
    target: int
    addresses: tuple[str, str]
    # The most retransmissions in a row that a rank's connection has had no answer to.
    unanswered: int = 0
    probes: tuple[Probe, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CountedWait:
    """A rank awaits a peer, on a route that counts their messages."""

    rank: int
    peer: int
    # The peer's count of what it has sent this rank, and this rank's count of what arrived.
    sent: int
    received: int
    # For how long the rank had stood still when it was counted.
    idle_s: float


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """It is stored with a failed run, so no field is renamed, and a new one has a default."""

    schedule: Schedule
    ranks_per_node: int
    # In the order in which they were made.
    observations: tuple[FailureRow, ...]
    # By rank: when the first observation came in, and once the ranks had come to rest.
    first_statuses: tuple[RankStatus, ...]
    statuses: tuple[RankStatus, ...]
    # Nodes whose agent has died or does not answer. Their ranks' statuses are out of date.
    silent_nodes: frozenset[int] = frozenset()
    # For each of those whose agent has not died: how long it has been silent.
    silence_s: Mapping[int, float] = field(default_factory=dict)
    # The longest time with no progress that was allowed when the first observation came in.
    deadline_s: float = 0.0
    # Each rank's batch where that never changes, and the longest that a busy host should take to
    # make and check one token of it.
    tokens: tuple[int, ...] = ()
    token_s: float = 0.0
    # Each rank's GPU.
    gpus: Mapping[int, str] = field(default_factory=dict)
    # These four are gathered only when no rank is to blame. The rate is that which a link needed
    # for the failed call to end in time. The waits are None if the route counts no messages.
    needed_bytes_per_s: float | None = None
    counted_waits: tuple[CountedWait, ...] | None = None
    paths: tuple[NetworkPath, ...] = ()
    rdma: RdmaSurvey | None = None
    # What was observed after all the rest was gathered, such as the library's own timeouts.
    later_observations: tuple[FailureRow, ...] = ()
    # With a soft NIC, its counters. They are empty if it did not answer.
    nic: Counters | None = None
    # Of a real server, whose ranks have no schedule and no statuses of the kind above.
    server: ServerEvidence | None = None

    @property
    def on_one_gpu(self) -> bool:
        return len(self.gpus) == len(self.statuses) and len(set(self.gpus.values())) == 1

    @property
    def nodes(self) -> int:
        return len(self.statuses) // self.ranks_per_node

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node


@dataclass(frozen=True, kw_only=True)
class Blame:
    kind: CulpritKind
    ranks: tuple[int, ...] = ()
    nodes: tuple[int, ...] = ()
    # Ranks, when the kind is unknown.
    suspects: tuple[int, ...] = ()
    # The observations that lead here, each a sentence.
    evidence: tuple[str, ...] = ()

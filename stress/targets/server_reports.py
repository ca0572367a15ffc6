"""What the driver and the agent of a server's node tell each other."""

from dataclasses import dataclass, field

from stress.analysis.server_evidence import EngineMarkers
from stress.faults.actions.process import FaultUpdate
from stress.machine.rank_processes import RankProcess


@dataclass(frozen=True, kw_only=True)
class ServerJob:
    command: str
    # The facts of this node that the command may use, such as EPSTRESS_NODE.
    variables: dict[str, str]
    plugin: bool


@dataclass(frozen=True, kw_only=True)
class FoundProcess:
    """A rank or an engine core, as its agent found it once the server answered."""

    process: RankProcess
    on_gpu: bool
    env: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class RankOrder:
    """A fault on one process: a signal, or else an action of the plugin."""

    fault: int
    pid: int
    action: int | str
    phase: str
    duration_s: float | None


@dataclass(frozen=True, kw_only=True)
class ProcessStatus:
    title: str
    stopped_s: float = 0.0
    # In seconds since the run began.
    died_s: float | None = None
    markers: EngineMarkers | None = None


@dataclass(kw_only=True)
class ServerStatus:
    # By process id: the ranks, the engine cores and the process that listens.
    processes: dict[int, ProcessStatus] = field(default_factory=dict)
    # Of the node's command, if it has ended: its code, and when that was seen.
    exit_code: int | None = None
    exited_s: float | None = None
    # Since the last status: what was printed and when, and what became of each fault.
    output: list[tuple[float, str]] = field(default_factory=list)
    faults: list[tuple[int, FaultUpdate]] = field(default_factory=list)

"""Which processes are the ranks of a job that epstress did not fork, and what state they are in."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from stress.kinds import Word

# vLLM's prefix is `VLLM` unless VLLM_PROCESS_NAME_PREFIX says otherwise.
_TITLE = re.compile(
    r"(?:sglang::(?P<scheduler>scheduler)|(?!ray::)[\w.-]+::(?:(?P<core>EngineCore)|Vllm|Worker)"
    r"(?:Worker)?)(?P<indices>(?:_[A-Z_]{0,12}\d{1,6}){0,8})(?=\s|$)"
)
_RAY_TITLE = re.compile(r"ray::(?:RayWorker(?:Wrapper|Proc)|(?P<core>\w*EngineCore)Actor)\b")
_INDEX = re.compile(r"_([A-Z_]*)(\d+)")


class Role(Word):
    WORKER = "worker"
    # vLLM's scheduler for one DP group. With the `uni` executor it also runs the model.
    ENGINE_CORE = "engine_core"


@dataclass(frozen=True)
class RankName:
    """What a process says of itself. An engine leaves out an index whose group has one member."""

    role: Role = Role.WORKER
    engine: str | None = None
    """`vllm` or `sglang`. None for a process that is known only by `RANK`."""
    dp: int | None = None
    pp: int | None = None
    pcp: int | None = None
    tp: int | None = None
    ep: int | None = None
    rank: int | None = None
    """From `RANK`. `global_ranks` works it out for the others."""


@dataclass(frozen=True)
class RankProcess:
    pid: int
    title: str
    name: RankName


class Status(Word):
    RUNNING = "running"
    SLEEPING = "sleeping"
    # In the kernel, where no signal reaches it: a driver call, or a file system.
    UNINTERRUPTIBLE = "uninterruptible"
    STOPPED = "stopped"
    ZOMBIE = "zombie"
    GONE = "gone"


_STATUSES: dict[str, Status] = {
    psutil.STATUS_RUNNING: Status.RUNNING,
    psutil.STATUS_DISK_SLEEP: Status.UNINTERRUPTIBLE,
    psutil.STATUS_STOPPED: Status.STOPPED,
    psutil.STATUS_TRACING_STOP: Status.STOPPED,
    psutil.STATUS_ZOMBIE: Status.ZOMBIE,
    psutil.STATUS_DEAD: Status.GONE,
}


@dataclass(frozen=True)
class ProcessState:
    status: Status
    cpu_s: float | None = None
    """Of all its threads, since it started."""
    wakeups: int | None = None
    """How often its main thread has gone to sleep. This stands still during one blocking call."""


def parse_title(title: str) -> RankName | None:
    """None unless it is the title of a vLLM worker or engine core, or of an SGLang scheduler."""
    if found := _RAY_TITLE.match(title):
        return RankName(Role.ENGINE_CORE if found["core"] else Role.WORKER, "vllm")
    if not (found := _TITLE.match(title)):
        return None
    index = {axis: int(number) for axis, number in _INDEX.findall(found["indices"])}
    if found["core"]:
        # Older releases wrote `EngineCore_1`.
        return RankName(Role.ENGINE_CORE, "vllm", dp=index.get("DP", index.get("")))
    engine = "sglang" if found["scheduler"] else "vllm"
    dp, pp, pcp, tp, ep = (index.get(axis) for axis in ("DP", "PP", "PCP", "TP", "EP"))
    return RankName(Role.WORKER, engine, dp, pp, pcp, tp, ep)


def has_replicas(names: Iterable[RankName]) -> bool:
    """Whether these are SGLang's plain DP replicas, each of which counts its TP ranks from 0."""
    pairs = {(n.dp, n.tp or 0) for n in names if n.engine == "sglang" and n.dp is not None}
    return len({tp for _, tp in pairs}) < len(pairs) or any(dp > tp for dp, tp in pairs)


def global_ranks(names: Sequence[RankName]) -> list[tuple[int, ...]]:
    """For each process of one job, the ranks that it stands for: none if that cannot be known.

    A worker is one rank. An engine core has the ranks of its DP group's workers, and is itself
    the rank in a job with no workers. Group sizes come from the highest index seen, so pass the
    processes of all hosts together.
    """
    workers = [name for name in names if name.role is Role.WORKER]
    stages, slices, shards = (
        1 + max((getattr(name, axis) or 0 for name in workers), default=0)
        for axis in ("pp", "pcp", "tp")
    )
    replicas = has_replicas(workers)

    def own_rank(name: RankName, peers: int) -> tuple[int, ...]:
        if name.rank is not None:
            return (name.rank,)
        if (name.dp, name.pp, name.pcp, name.tp, name.ep) == (None,) * 5:
            return (0,) if peers == 1 and name.engine else ()
        if name.engine == "vllm" and name.ep is not None and name.pp is None:
            return (name.ep,)
        # With DP-attention, SGLang's TP index already runs over all DP groups.
        group = (name.dp or 0) if name.engine == "vllm" or replicas else 0
        stage = group * stages + (name.pp or 0)
        return ((stage * slices + (name.pcp or 0)) * shards + (name.tp or 0),)

    if not workers:
        return [own_rank(name, len(names)) for name in names]
    groups: dict[int | None, set[int]] = {}
    for name in workers:
        groups.setdefault(name.dp, set()).update(own_rank(name, len(workers)))
    return [
        own_rank(name, len(workers))
        if name.role is Role.WORKER
        else tuple(sorted(groups.get(name.dp, ())))
        for name in names
    ]


def find_rank_processes(pids: Iterable[int] | None = None) -> list[RankProcess]:
    """The ranks on this host, or those among `pids` and their descendants, ordered by id.

    An engine's titles decide. If there is none, the ranks are the Python processes with `RANK`.
    A process that has ended has lost both, so find the ranks early and keep them.
    """
    titled, numbered = [], {}
    for process in psutil.process_iter() if pids is None else _with_descendants(pids):
        with contextlib.suppress(psutil.Error):
            title = " ".join(" ".join(process.cmdline()).split())
            if name := parse_title(title):
                titled.append(RankProcess(process.pid, title, name))
            elif "python" in Path(process.exe()).name and process.pid != os.getpid():
                variables = process.environ()
                if re.fullmatch("[0-9]{1,6}", rank := variables.get("RANK", "")):
                    found = RankProcess(process.pid, title, RankName(rank=int(rank)))
                    parents = {parent.pid for parent in process.parents()}
                    numbered[process.pid] = (found, (rank, variables.get("LOCAL_RANK")), parents)
    # A launcher may have the `RANK` of its pod, and a rank's helpers inherit the rank's.
    launchers = {
        parent
        for _, place, parents in numbered.values()
        for parent in parents & numbered.keys()
        if numbered[parent][1] != place
    }
    ranks = numbered.keys() - launchers
    by_variable = [numbered[pid][0] for pid in ranks if not numbered[pid][2] & ranks]
    return sorted(titled or by_variable, key=lambda process: process.pid)


def read_state(pid: int) -> ProcessState:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            status = _STATUSES.get(process.status(), Status.SLEEPING)
            times = process.cpu_times()
            wakeups = None
            # Sandboxed kernels do not count them.
            with contextlib.suppress(NotImplementedError):
                wakeups = process.num_ctx_switches().voluntary or None
            return ProcessState(status, round(times.user + times.system, 2), wakeups)
    except psutil.ZombieProcess:
        return ProcessState(Status.ZOMBIE)
    except psutil.NoSuchProcess:
        return ProcessState(Status.GONE)


def _with_descendants(pids: Iterable[int]) -> set[psutil.Process]:
    found = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            found |= {process, *process.children(recursive=True)}
    return found

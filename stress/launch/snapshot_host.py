"""Takes the snapshot of one host. Ray runs this on each node, so it imports little."""

import contextlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pynvml

from stress.machine.counters import NicReader, NicSample, growth
from stress.machine.gpu_use import GpuUse, is_gpu_busy, read_gpu_use
from stress.machine.gpus import ask, nvlink_bytes, nvml_session
from stress.machine.rank_processes import RankName, RankProcess, find_rank_processes
from stress.machine.stacks import Notes, sample_ranks


@dataclass(frozen=True)
class HostSnapshot:
    host: str
    processes: frozenset[str] = frozenset()
    """Names that are the same on every Ray node from which these processes can be seen."""
    shares_network: bool = False
    stacks: str = ""
    gpus_before: list[GpuUse] = field(default_factory=list)
    gpus_after: list[GpuUse] = field(default_factory=list)
    nics: list[NicSample] = field(default_factory=list)
    """What their counters gained."""


def snapshot_host(
    pids: Sequence[int] | None, duration_s: float, is_ray_node: bool = False
) -> HostSnapshot:
    """Of the ranks among `pids` and their descendants, or else of the whole host."""
    host, processes = socket.gethostname(), find_rank_processes(pids)
    # Processes that were asked for by id are compared even if they do not say which rank they are.
    processes = processes or [RankProcess(pid, "", RankName()) for pid in dict.fromkeys(pids or ())]
    # Nodes that share a kernel, as a lab's do, see each other's ranks. Their networks differ.
    network = _namespace(os.getpid(), "net")
    near = [process for process in processes if _namespace(process.pid, "net") == network]
    if not processes:
        return HostSnapshot(host)
    if is_ray_node and near:
        processes = near
    with contextlib.ExitStack() as session:
        with contextlib.suppress(pynvml.NVMLError):
            session.enter_context(nvml_session())
        reader = NicReader()
        nics_before, gpus_before = reader.sample() + _nvlinks(), read_gpu_use()

        def more_notes() -> dict[int, Notes]:
            gpus, gained = read_gpu_use(), growth(nics_before, reader.sample() + _nvlinks())
            fast = [nic for nic in gained if nic.kind in ("rdma", "nvlink")]
            sent = sum(nic.counters.get("sent_bytes", 0) for nic in fast) if fast else None
            return {
                process.pid: Notes(gpu_busy=is_gpu_busy(process.pid, gpus), fabric_bytes=sent)
                for process in processes
            }

        stacks = sample_ranks(processes, host, duration_s, more_notes=more_notes)
        nics, gpus_after = growth(nics_before, reader.sample() + _nvlinks()), read_gpu_use()
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    space = f"{kernel} {_namespace(os.getpid(), 'pid')}"
    names = frozenset(f"{space} {process.pid}" for process in processes)
    return HostSnapshot(host, names, bool(near), stacks, gpus_before, gpus_after, nics)


def _nvlinks() -> list[NicSample]:
    indices = range(ask("nvmlDeviceGetCount") or 0)
    handles = {index: ask("nvmlDeviceGetHandleByIndex", index) for index in indices}
    counters = {index: nvlink_bytes(one) for index, one in handles.items() if one is not None}
    return [NicSample(f"GPU {index}", "nvlink", one, {}) for index, one in counters.items() if one]


def _namespace(pid: int, kind: str) -> str | None:
    try:
        return str(Path(f"/proc/{pid}/ns/{kind}").readlink())
    except OSError:
        return None

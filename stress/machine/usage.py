"""What a node's processes and GPUs hold, for a soak to watch from run to run."""

import contextlib
import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pynvml

from stress.machine.gpus import ask, nvml_session


@dataclass(frozen=True)
class Usage:
    # Anonymous and swapped pages. Mapped files come and go with the kernel's cache.
    memory_bytes: int
    descriptors: int
    # With the children that it has reaped.
    cpu_ticks: int


@dataclass(frozen=True, kw_only=True)
class NodeUsage:
    # The agent and then its fork server, by process id.
    keepers: dict[int, Usage]
    # By rank, during a run.
    ranks: dict[int, Usage]
    # The ids of earlier runs' ranks that were killed and are still there.
    undead: tuple[int, ...]
    # In use by anyone, by GPU UUID.
    gpu_bytes: dict[str, int]
    # The names in /dev/shm, whoever made them.
    shared_files: frozenset[str] = frozenset()
    # Of the cores that the agent may use, since boot: busy, and in all.
    host_ticks: tuple[int, int]


def usage_of(pid: int) -> Usage | None:
    """None if the process has ended."""
    folder = Path(f"/proc/{pid}")
    try:
        lines = (folder / "status").read_bytes().splitlines()
        times = (folder / "stat").read_bytes().rpartition(b")")[2].split()[11:15]
        descriptors = sum(1 for _ in (folder / "fd").iterdir())
    except OSError:
        return None
    sizes = {line.split()[0]: int(line.split()[1]) for line in lines if line.endswith(b" kB")}
    if b"VmRSS:" not in sizes:
        return None
    kib = sizes.get(b"RssAnon:", sizes[b"VmRSS:"]) + sizes.get(b"VmSwap:", 0)
    return Usage(1024 * kib, descriptors, sum(map(int, times)))


def give_back_free_memory() -> None:
    """glibc keeps what threads have freed, which would creep up like a leak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def node_usage(server: int | None, ranks: Mapping[int, int], undead: Sequence[int]) -> NodeUsage:
    """Runs in the agent. `ranks` maps each to its process id."""
    if not ranks:
        give_back_free_memory()
    return NodeUsage(
        keepers={pid: one for pid in (os.getpid(), server) if pid and (one := usage_of(pid))},
        ranks={rank: one for rank, pid in ranks.items() if (one := usage_of(pid))},
        undead=tuple(undead),
        gpu_bytes=_gpu_bytes(),
        shared_files=frozenset(() if ranks else (path.name for path in Path("/dev/shm").glob("*"))),
        host_ticks=_host_ticks(),
    )


def _gpu_bytes() -> dict[str, int]:
    used = {}
    with contextlib.suppress(pynvml.NVMLError), nvml_session():
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = ask("nvmlDeviceGetHandleByIndex", index)
            memory = None if handle is None else ask("nvmlDeviceGetMemoryInfo", handle)
            if memory is not None:
                used[str(ask("nvmlDeviceGetUUID", handle))] = int(memory.used)
    return used


def _host_ticks() -> tuple[int, int]:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    busy = total = 0
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            # User, nice, system, idle, iowait, irq, softirq and steal.
            ticks = [int(field) for field in fields[:8]]
            total += sum(ticks)
            busy += sum(ticks) - sum(ticks[3:5])
    return busy, total

"""Processes as /proc shows them."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Process:
    pid: int
    # With the id, this tells a process from a later one that was given the same id.
    start_ticks: int
    parent: int
    state: str


def look_up(pid: int) -> Process | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return Process(pid, int(fields[19]), int(fields[1]), fields[0].decode())
    except (OSError, IndexError):
        return None


def is_running(pid: int, start_ticks: int) -> bool:
    process = look_up(pid)
    return process is not None and process.start_ticks == start_ticks and process.state != "Z"


def descendants(*pids: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for name in os.listdir("/proc"):  # noqa: PTH208
        if name.isdecimal() and (process := look_up(int(name))):
            children.setdefault(process.parent, []).append(process)
    found = [child for pid in pids for child in children.pop(pid, [])]
    for process in found:
        found += children.pop(process.pid, [])
    return found


def signal_on_parent_death(number: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG)")

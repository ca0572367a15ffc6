"""Processes as /proc shows them."""

import contextlib
import ctypes
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# The kernel gives its first PID namespace this number on every host.
_HOST_PID_NAMESPACE = "pid:[4026531836]"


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
    for process in filter(None, map(look_up, _all_pids())):
        children.setdefault(process.parent, []).append(process)
    found = [child for pid in pids for child in children.pop(pid, [])]
    for process in found:
        found += children.pop(process.pid, [])
    return found


def has_host_pids(root: Path) -> bool:
    """Whether process ids here are those in the kernel's log. In most containers they are not."""
    try:
        return str((root / "proc/self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
    except OSError:
        return False


def started_with(name: str, value: str) -> list[Process]:
    """The processes whose program was started with this variable in its environment."""
    entry, found = os.fsencode(f"{name}={value}"), []
    for process in filter(None, map(look_up, _all_pids())):
        with contextlib.suppress(OSError):
            if entry in Path(f"/proc/{process.pid}/environ").read_bytes().split(b"\0"):
                found.append(process)
    return found


def send_signal(processes: Iterable[Process], number: int) -> list[Process]:
    """Returns those that got it. A later process with the same id does not."""
    signalled = []
    for process in processes:
        now = look_up(process.pid)
        # One whose first thread has ended shows as a zombie, and its other threads may still run.
        if now is not None and now.start_ticks == process.start_ticks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)
                signalled.append(process)
    return signalled


def signal_on_parent_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes a child of this process."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option})")


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]  # noqa: PTH208

"""The Python stacks of running processes, read by py-spy, which never stops them for it."""

import json
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypedDict

from stress.kinds import Word
from stress.machine.probe import connections_of
from stress.machine.rank_processes import RankProcess, Status, read_state

NOTES_PREFIX = "Seen by epstress: "
_MAX_AT_ONCE = 32
# A process that runs while it is read can change under the reader, which then gives up.
_ATTEMPTS = 3


class StackProblem(Word):
    NO_PERMISSION = "no_permission"
    NO_PY_SPY = "no_py_spy"
    TIMED_OUT = "timed_out"
    ENDED = "ended"
    UNREADABLE = "unreadable"

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    StackProblem.NO_PERMISSION: (
        "epstress has no right to trace the process. Run it as root with CAP_SYS_PTRACE: "
        "`docker exec --privileged` into a running container, `--cap-add SYS_PTRACE` for a new "
        "one, or SYS_PTRACE under `securityContext.capabilities.add` in Kubernetes. For your own "
        "processes, `sysctl kernel.yama.ptrace_scope=0` on the host is enough."
    ),
    StackProblem.NO_PY_SPY: "py-spy is not installed. Install it with `pip install py-spy`.",
    StackProblem.TIMED_OUT: "py-spy did not answer in time.",
    StackProblem.ENDED: "The process has ended.",
    StackProblem.UNREADABLE: "py-spy could not read it. It may be too old for that Python.",
}


@dataclass(frozen=True)
class StackDump:
    text: str
    """What py-spy printed: the dump, or with a `problem` the first line of its error."""
    problem: StackProblem | None = None

    @property
    def threads(self) -> str:
        """The text without the process's command line, which can hold secrets."""
        _, marker, rest = self.text.rpartition("\nPython v")
        return f"{marker}{rest}".strip() + "\n"


class Notes(TypedDict, total=False):
    """What `sample_ranks` knows beside a stack. It is one line of JSON under the title."""

    host: str
    rank: int | None
    at_s: float
    """Since the first sample on this host."""
    status: Status
    cpu_s: float | None
    wakeups: int | None
    problem: StackProblem | None
    gpu_busy: bool | None
    fabric_bytes: int | None
    """What its host has sent over RDMA and NVLink since the first sample."""
    resending: bool
    """One of its TCP connections is sending data again that was not acknowledged."""


def dump_stacks(pids: Iterable[int], timeout_s: float = 3.0) -> dict[int, StackDump]:
    """The stacks of all these processes, taken at once. It returns within `timeout_s`."""
    pids, deadline = list(pids), time.monotonic() + timeout_s
    # An environment that was not activated has py-spy beside its Python, and not on PATH.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (program := shutil.which("py-spy", path=folders)) is None:
        return dict.fromkeys(pids, StackDump("", StackProblem.NO_PY_SPY))
    with ThreadPoolExecutor(_MAX_AT_ONCE) as pool:
        dumps = pool.map(lambda pid: _dump(program, pid, deadline), pids)
        return dict(zip(pids, dumps, strict=True))


def sample_ranks(
    processes: Sequence[RankProcess],
    host: str,
    duration_s: float = 1.0,
    interval_s: float = 0.25,
    timeout_s: float = 3.0,
    more_notes: Callable[[], Mapping[int, Notes]] = dict,
) -> str:
    """The state and stacks of processes, again and again until `duration_s` has passed.

    The text is py-spy's, with a line of `Notes` under each title. `analysis.stacks_text` reads it,
    also when that of several hosts is joined. `more_notes` gives further notes by process id.
    """
    parts = []
    start_s = time.monotonic()
    while True:
        at_s = time.monotonic() - start_s
        states = {process.pid: read_state(process.pid) for process in processes}
        dumps, more = dump_stacks(states, timeout_s), more_notes()
        for process in processes:
            state, dump = states[process.pid], dumps[process.pid]
            notes = Notes(host=host, rank=process.name.rank, at_s=round(at_s, 2))
            notes |= Notes(status=state.status, cpu_s=state.cpu_s, wakeups=state.wakeups)
            notes |= Notes(problem=dump.problem) | more.get(process.pid, Notes())
            if at_s >= duration_s and any(connections_of([process.pid]).values()):
                notes["resending"] = True
            known = {key: value for key, value in notes.items() if value is not None}
            title = process.title if process.name.engine else "python"
            parts.append(f"Process {process.pid}: {title}\n{NOTES_PREFIX}{json.dumps(known)}")
            parts.append(dump.threads)
        if at_s >= duration_s:
            return "\n".join(parts) + "\n"
        time.sleep(max(0.0, start_s + min(at_s + interval_s, duration_s) - time.monotonic()))


def _dump(program: str, pid: int, deadline: float) -> StackDump:
    command = [program, "dump", "--nonblocking", "--pid", str(pid)]
    error = ""
    for _ in range(_ATTEMPTS):
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=max(0.0, deadline - time.monotonic()),
            )
        except subprocess.TimeoutExpired:
            return StackDump("", StackProblem.TIMED_OUT)
        except OSError as failure:
            return StackDump(str(failure), StackProblem.UNREADABLE)
        if done.returncode == 0:
            return StackDump(done.stdout)
        error = done.stderr.strip().partition("\n")[0]
        if read_state(pid).status in (Status.ZOMBIE, Status.GONE):
            return StackDump(error, StackProblem.ENDED)
        if "permission denied" in done.stderr.lower() or "not permitted" in done.stderr:
            return StackDump(error, StackProblem.NO_PERMISSION)
    return StackDump(error, StackProblem.UNREADABLE)

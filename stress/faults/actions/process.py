"""A process that applies one fault and undoes it, whatever becomes of the one that asked.

It is nobody's child and has a session of its own, so stopping or killing a job does not reach it.
It undoes the fault when its duration is over, when its input closes, or on SIGTERM.
"""

import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from stress.machine.processes import Process, descendants, look_up

_BOOT = """import json, sys
sys.path[:] = json.loads(sys.argv[1])
from stress.faults.actions.process import main
main(sys.argv[2])"""
_LOOK_S = 0.01
_MAX_OUTPUT_BYTES = 300


class FaultUpdate(NamedTuple):
    # `failed` means that the fault was not applied, and `stuck` that it was not undone.
    event: Literal["fired", "failed", "undone", "stuck"]
    detail: str = ""

    @property
    def is_last(self) -> bool:
        return self.event in ("undone", "stuck")


@dataclass(frozen=True, kw_only=True)
class ProcessOrder:
    kind: Literal["command", "kill_node", "freeze_node"]
    duration_s: float | None = None
    inject: tuple[str, ...] = ()
    heal: tuple[str, ...] = ()
    timeout_s: float = 0.0
    # A node is its agent and all that descends from it.
    agent_pid: int = 0
    agent_start_ticks: int = 0


class FaultProcess:
    """Starts that process and reads its updates. No method waits for the fault."""

    def __init__(self, order: ProcessOrder) -> None:
        self._order = order
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""

    def start(self) -> None:
        path, order = json.dumps(sys.path), json.dumps(asdict(self._order))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, path, order],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def updates(self) -> list[FaultUpdate]:
        process = self._process
        if process is None or process.stdout is None or process.stdout.closed:
            return []
        process.poll()
        if not select.select([process.stdout], [], [], 0)[0]:
            return []
        said = process.stdout.read(2**16)
        *lines, self._unread = (self._unread + said).split(b"\n")
        updates = [FaultUpdate(*json.loads(line)) for line in lines]
        if not said:
            updates.append(FaultUpdate("stuck", "the process that was to undo it has died"))
        if updates and updates[-1].is_last:
            self.end()
            process.stdout.close()
            process.wait()
        return updates

    def end(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()


def main(text: str) -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    # Ray blocks some signals in its processes, and a mask outlives exec.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signalled, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    order, endings = ProcessOrder(**json.loads(text)), [sys.stdin.fileno(), signalled]
    if order.kind == "command":
        _command(order, endings)
    else:
        _node(order, endings)


def _say(update: FaultUpdate) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), json.dumps(update).encode() + b"\n")


def _command(order: ProcessOrder, endings: list[int]) -> None:
    problem = _run(order.inject, order.timeout_s, endings)
    _say(FaultUpdate("failed", problem) if problem else FaultUpdate("fired"))
    if not problem:
        select.select(endings, [], [], order.duration_s)
    # A command that failed may have done half of its work.
    problem = _run(order.heal, order.timeout_s, [])
    _say(FaultUpdate("stuck", problem) if problem else FaultUpdate("undone"))


def _run(words: tuple[str, ...], timeout_s: float, endings: list[int]) -> str | None:
    """What went wrong, if anything."""
    shown, end_s = f"`{shlex.join(words):.200}`", time.monotonic() + timeout_s
    # A pipe would be held open by whatever the command leaves running.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return f"{shown} could not be run: {error.strerror}"
        while process.poll() is None:
            is_over = bool(select.select(endings, [], [], _LOOK_S)[0])
            if process.poll() is None and (is_over or time.monotonic() > end_s):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return (
                    f"{shown} did not end {'before the run' if is_over else f'in {timeout_s:g} s'}"
                )
        if not process.returncode:
            return None
        output.seek(max(0, os.fstat(output.fileno()).st_size - _MAX_OUTPUT_BYTES))
        said = " ".join(output.read(_MAX_OUTPUT_BYTES).decode(errors="replace").split())
    return f"{shown} exited with code {process.returncode}{f': {said}' if said else ''}"


def _node(order: ProcessOrder, endings: list[int]) -> None:
    agent = look_up(order.agent_pid)
    if agent is None or agent.start_ticks != order.agent_start_ticks:
        _say(FaultUpdate("failed", "the node's agent had already gone"))
    else:
        # The agent goes first, or it would report what happens to its ranks.
        _signal([agent], signal.SIGSTOP)
        processes = [agent, *descendants(agent.pid)]
        _signal(processes, signal.SIGKILL if order.kind == "kill_node" else signal.SIGSTOP)
        _say(FaultUpdate("fired"))
        if order.kind == "freeze_node":
            select.select(endings, [], [], order.duration_s)
            # And it wakes last, or it would find its ranks stopped.
            _signal(processes[::-1], signal.SIGCONT)
    _say(FaultUpdate("undone"))


def _signal(processes: list[Process], number: int) -> None:
    for process in processes:
        now = look_up(process.pid)
        if now is not None and now.start_ticks == process.start_ticks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

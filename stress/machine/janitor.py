"""Ends all the processes that inherited one variable, and their descendants."""

import signal
import time
from collections.abc import Callable

from stress.machine.processes import Process, descendants, send_signal, started_with

# Embedded Ray's, whose value is its folder. The history stores no variable that is called a token.
OWNER_VARIABLE = "EPSTRESS_OWNER_TOKEN"
# What a janitor's owner writes before it closes the janitor's input, if it will start nothing more.
IN_ORDER = b"done\n"
_PATIENCE_S = 4.0
# A process shows no environment while it starts a program, so one empty look proves nothing.
_QUIET_S, _QUIET_IN_ORDER_S = 0.5, 0.02
_LOOK_S = 0.02


def marked_processes(name: str, value: str) -> list[Process]:
    marked = started_with(name, value)
    found = [*marked, *descendants(*(process.pid for process in marked))]
    return list({process.pid: process for process in found}.values())


def end_processes(
    name: str,
    value: str,
    in_order: bool,
    before_kill: Callable[[list[Process]], None] = lambda processes: None,
) -> None:
    began_s = seen_s = time.monotonic()
    while time.monotonic() - began_s < _PATIENCE_S:
        looked_s = time.monotonic()
        if ours := _stop_all(name, value):
            before_kill(ours)
            send_signal(ours, signal.SIGKILL)
            seen_s = time.monotonic()
        elif looked_s - seen_s >= (_QUIET_IN_ORDER_S if in_order else _QUIET_S):
            break
        time.sleep(_LOOK_S)


def _stop_all(name: str, value: str) -> list[Process]:
    """A child may have dropped the variable, so no parent dies before its children are known."""
    stopped: dict[int, Process] = {}
    while True:
        new = [process for process in marked_processes(name, value) if process.pid not in stopped]
        # Those that may not be signalled, such as another user's, could multiply for ever.
        if not (signalled := send_signal(new, signal.SIGSTOP)):
            return list(stopped.values())
        stopped |= {process.pid: process for process in signalled}

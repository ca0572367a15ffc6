"""Ends embedded Ray's processes and removes its folder when the driver goes, however it goes.

The driver has gone when the input ends. It may go while Ray starts, before it could list what Ray
has started, so those processes are known by a variable that they all inherit.
"""

import shutil
import signal
import sys
import time

from stress.machine.processes import Process, descendants, send_signal, started_with

# Its value is the folder. The history stores no variable that is called a token.
OWNER_VARIABLE = "EPSTRESS_OWNER_TOKEN"
# What a driver writes once it has shut Ray down, and will start nothing more.
IN_ORDER = b"done\n"
_PATIENCE_S = 4.0
# A process shows no environment while it starts a program, so one empty look proves nothing.
_QUIET_S, _QUIET_IN_ORDER_S = 0.5, 0.02
_LOOK_S = 0.02


def clean_up(folder: str, quiet_s: float) -> None:
    began_s = seen_s = time.monotonic()
    while time.monotonic() - began_s < _PATIENCE_S:
        looked_s = time.monotonic()
        if ours := _stop_all(folder):
            send_signal(ours, signal.SIGKILL)
            seen_s = time.monotonic()
        elif looked_s - seen_s >= quiet_s:
            break
        time.sleep(_LOOK_S)
    shutil.rmtree(folder, ignore_errors=True)


def _stop_all(folder: str) -> list[Process]:
    """A child may have dropped the variable, so no parent dies before its children are known."""
    stopped: dict[int, Process] = {}
    while True:
        marked = started_with(OWNER_VARIABLE, folder)
        found = [*marked, *descendants(*(process.pid for process in marked))]
        new = {process.pid: process for process in found if process.pid not in stopped}
        # Those that may not be signalled, such as another user's, could multiply for ever.
        if not (signalled := send_signal(new.values(), signal.SIGSTOP)):
            return list(stopped.values())
        stopped |= {process.pid: process for process in signalled}


if __name__ == "__main__":
    in_order = sys.stdin.buffer.read() == IN_ORDER
    clean_up(sys.argv[1], _QUIET_IN_ORDER_S if in_order else _QUIET_S)

"""Ends embedded Ray's processes and removes its folder when the driver goes, however it goes.

It reads the id and start time of each process that the driver started for Ray, to the input's end.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

from stress.machine.processes import descendants, is_running

_PATIENCE_S = 3.0


def clean_up(folder: str, started: list[tuple[int, int]]) -> None:
    ours = [one for one in started if is_running(*one)]
    ours += [(child.pid, child.start_ticks) for child in descendants(*(pid for pid, _ in ours))]
    deadline = time.monotonic() + _PATIENCE_S
    while (ours := [one for one in ours if is_running(*one)]) and time.monotonic() < deadline:
        for pid, _ in ours:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    clean_up(sys.argv[1], [(int(line.split()[0]), int(line.split()[1])) for line in sys.stdin])

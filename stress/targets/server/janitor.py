"""Ends a server's processes and removes what they made, when its agent goes or is done with it.

It is nobody's child, so that a signal to the agent and all its descendants does not reach it.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from stress.machine.janitor import IN_ORDER, end_processes
from stress.targets.server.shared_files import SharedFiles

# Every process of a server inherits this. Its value is the server's folder.
SERVER_VARIABLE = "EPSTRESS_SERVER_TOKEN"


def main(folder: str) -> None:
    files = SharedFiles(Path(folder))
    in_order = sys.stdin.buffer.read() == IN_ORDER
    end_processes(SERVER_VARIABLE, folder, in_order, lambda found: files.note(p.pid for p in found))
    for path in files.left():
        with contextlib.suppress(OSError):
            path.unlink()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    main(sys.argv[1])

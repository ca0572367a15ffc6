"""Ends embedded Ray's processes and removes its folder when the driver goes, however it goes.

The driver has gone when the input ends. It may go while Ray starts, before it could list what Ray
has started, so those processes are known by a variable that they all inherit.
"""

import shutil
import sys

from stress.machine.janitor import IN_ORDER, OWNER_VARIABLE, end_processes

if __name__ == "__main__":
    end_processes(OWNER_VARIABLE, sys.argv[1], sys.stdin.buffer.read() == IN_ORDER)
    shutil.rmtree(sys.argv[1], ignore_errors=True)

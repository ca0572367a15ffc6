"""The faults that a rank's process does to itself."""

import math
import os
import signal
import time

from stress.scenario.rank_faults import Delay, Freeze, Hang, Kill, RankFault


def fire(fault: RankFault) -> None:
    """Returns when the fault is over. For `skip` there is nothing to do but leave the call out."""
    if isinstance(fault, Kill):
        os.kill(os.getpid(), signal.SIGKILL)
    elif isinstance(fault, Freeze):
        # If it has a duration, the agent sends SIGCONT.
        signal.raise_signal(signal.SIGSTOP)
    elif isinstance(fault, Hang):
        end = time.monotonic() + (fault.duration or math.inf)
        while time.monotonic() < end:
            pass
    elif isinstance(fault, Delay):
        time.sleep(fault.duration)

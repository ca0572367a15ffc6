"""Gloo with a JIT of its own, which no scenario announces."""

import subprocess
import sys

from stress.backends.collective.direct import GlooDirect

_WORK = "import time\nend = time.monotonic() + 1.2\nwhile time.monotonic() < end: pass"


class RunsACompiler(GlooDirect):
    """In its tenth dispatch, rank 1 sleeps while a process of its own works."""

    calls = 0

    def dispatch(self, batch):
        self.calls += 1
        if (self.calls, self.setup.rank) == (10, 1):
            subprocess.run([sys.executable, "-S", "-c", _WORK], check=True)
        return super().dispatch(batch)

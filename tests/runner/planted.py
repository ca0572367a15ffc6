"""Gloo with a bug in it, which no fault announces. `backend_options.bug` says which."""

import dataclasses
import os
import signal
import subprocess
import time

from stress.backends.collective.direct import GlooDirect

CULPRIT, CALL = 2, 7


class Planted(GlooDirect):
    def __init__(self, setup):
        super().__init__(setup)
        self.bug, self.calls, self.last = setup.options["bug"], 0, None
        if self.bug == "raises_everywhere":
            raise RuntimeError("this library is misconfigured")

    def dispatch(self, batch):
        self.calls += 1
        strikes = (self.setup.rank, self.calls) == (CULPRIT, CALL)
        if strikes and self.bug == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if strikes and self.bug == "stopped_inside":
            signal.raise_signal(signal.SIGSTOP)
        if (self.setup.rank, self.calls, self.bug) == (0, CALL, "hangs_beside_a_pause"):
            pid = os.getpid()
            subprocess.Popen(
                ["sh", "-c", f"sleep 2.2; kill -STOP {pid}; sleep 1.5; kill -CONT {pid}"]
            )
        if strikes and self.bug in ("hangs_inside", "hangs_beside_a_pause"):
            time.sleep(600)
        received, last = super().dispatch(batch)(), self.last
        self.last = received
        if strikes and self.bug == "stale":
            received.x[0] = last.x[0]
        if strikes and self.bug == "lost":
            received = dataclasses.replace(received, counts=received.topk_idx.new_tensor([1]))
        return lambda: received

    def combine(self, rows, batch, received):
        try:
            combined = super().combine(rows, batch, received)()
        except RuntimeError:
            if self.bug != "swallows_errors":
                raise
            combined = batch.x.new_zeros(batch.x.shape)
        return lambda: combined

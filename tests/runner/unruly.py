"""Gloo that returns, raises, prints or starts what `backend_options.does` says."""

import os
import subprocess
import sys
from pathlib import Path

from stress.api import CannotStart
from stress.backends.collective.direct import GlooDirect

# With two rounds of warm-up and two layers.
FIRST_CALL_OF_STEP_4 = 11
FLOOD_BYTES = 20_000_000
TIMEOUT = "DeepEP timeout check failed: rank = 0, thread = 1, value = 1024)"
# The daemon has no parent, no environment and a session of its own, and has a child in turn.
DAEMON = """import os, sys, time
if not os.fork():
    os.setsid()
    os.fork()
    open(os.path.join(sys.argv[1], str(os.getpid())), "w").close()
    time.sleep(600)"""


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no words")


class Unruly(GlooDirect):
    def __init__(self, setup):
        super().__init__(setup)
        self.does, self.calls = setup.options["does"], 0
        if self.does == "detaches" and setup.rank == 0:
            folder = Path(setup.options["folder"])
            subprocess.run([sys.executable, "-S", "-c", DAEMON, folder], env={}, check=True)
            while len(list(folder.iterdir())) < 2:
                os.sched_yield()

    def versions(self):
        if self.does != "odd_versions":
            return {}
        odd = {"number": 22703, (1, 2): b"\xff1.0", "none": None, "broken": Unprintable()}
        return {**odd, "half": "\ud800", "huge": "v" * FLOOD_BYTES}

    def dispatch(self, batch):
        self.calls += 1
        if (self.setup.rank, self.calls) == (0, FIRST_CALL_OF_STEP_4):
            getattr(self, self.does, lambda: None)()
        return super().dispatch(batch)

    def floods(self):
        line = self.setup.options["line"]
        print(line * (FLOOD_BYTES // len(line)) + self.setup.options.get("then", "the end"))

    def floods_for_ever(self):
        while True:
            print("waiting\n" * 100_000)

    def cannot_start(self):
        raise CannotStart("the link went away")

    def raises_much(self):
        raise RuntimeError("it broke \ud800" + "x" * FLOOD_BYTES)

    def raises_unprintable(self):
        raise Unprintable

    def aborts_after_a_flood(self):
        print("noise\n" * 200_000 + "CUDA error: an illegal memory access was encountered")
        os._exit(7)

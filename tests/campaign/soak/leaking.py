"""Gloo that gets worse as time goes on."""

import os
import time
from pathlib import Path

from stress.backends.collective.direct import GlooDirect
from stress.errors import CannotStart


class LeaksDescriptors(GlooDirect):
    def dispatch(self, batch):
        os.dup(1)
        return super().dispatch(batch)


class SlowsDown(GlooDirect):
    """A dispatch takes 1 ms more for each 4 s since the Unix time `backend_options.since`."""

    def dispatch(self, batch):
        time.sleep((time.time() - self.setup.options["since"]) / 4000)
        return super().dispatch(batch)


class StopsStarting(GlooDirect):
    """Once the file `backend_options.broken` is there."""

    def __init__(self, setup):
        if Path(setup.options["broken"]).exists():
            raise CannotStart("the device is gone")
        super().__init__(setup)

"""Gloo that gets worse as time goes on."""

import os
import time

from stress.exchange.collective import GlooDirect


class LeaksDescriptors(GlooDirect):
    def dispatch(self, batch):
        os.dup(1)
        return super().dispatch(batch)


class SlowsDown(GlooDirect):
    """A dispatch takes 10 ms more for each minute since the Unix time `backend_options.since`."""

    def dispatch(self, batch):
        time.sleep((time.time() - self.setup.options["since"]) / 6000)
        return super().dispatch(batch)

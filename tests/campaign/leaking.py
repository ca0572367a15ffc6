"""Gloo that never gives back what a dispatch takes."""

import os

from stress.exchange.collective import GlooDirect


class LeaksDescriptors(GlooDirect):
    def dispatch(self, batch):
        os.dup(1)
        return super().dispatch(batch)

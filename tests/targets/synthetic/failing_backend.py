"""A back end whose combine raises what torch raises after a kernel's fault. There is no GPU."""

from stress.backends.collective.direct import GlooDirect


class FailsInCombine(GlooDirect):
    calls = 0

    def combine(self, rows, batch, received):
        self.calls += 1
        if self.setup.rank == 1 and self.calls == 7:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return super().combine(rows, batch, received)

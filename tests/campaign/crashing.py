"""A back end with the bug that its option names."""

from examples.gather_backend import Gather


class Crashing(Gather):
    nvshmem_qp_depth = 0

    def dispatch(self, batch):
        getattr(self, self.setup.options["bug"])([])
        return super().dispatch(batch)

    def pack(self, rows):
        return rows[0]

    def unpack(self, rows):
        return rows[0]

    def too_shallow(self, rows):
        assert self.nvshmem_qp_depth >= (len(rows) + 1) * 2

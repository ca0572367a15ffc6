"""Makes process groups for side traffic and rebalancing, apart from the back end's own."""

from datetime import timedelta

import torch.distributed as dist

from stress.backends.collective.direct import pose_as_host
from stress.backends.protocol import Setup
from stress.errors import CannotStart


class Groups:
    def __init__(self, setup: Setup, timeout_s: float) -> None:
        self._setup = setup
        self._timeout = timedelta(seconds=timeout_s)

    def new(self, library: str, max_ctas: int | None = None) -> dist.ProcessGroup:
        """A group of all ranks. Every rank must ask for its groups in the same order."""
        if (library == "nccl" or max_ctas) and self._setup.device.type != "cuda":
            raise CannotStart("NCCL and max_ctas need a GPU, and this back end uses none")
        if library == "nccl":
            pose_as_host(self._setup)
        options = None
        if max_ctas is not None:
            options = dist.ProcessGroupNCCL.Options()
            options.config.min_ctas, options.config.max_ctas = 1, max_ctas
        if not dist.is_initialized():
            self._setup.join("gloo")
        group: dist.ProcessGroup = dist.new_group(
            backend=library, timeout=self._timeout, pg_options=options
        )
        return group

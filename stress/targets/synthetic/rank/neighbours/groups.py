"""Communicators that no exchange can get into."""

from datetime import timedelta

import torch.distributed as dist

from stress.backends.collective.direct import pose_as_host
from stress.backends.protocol import Setup
from stress.errors import CannotStart


class Groups:
    def __init__(self, setup: Setup, timeout_s: float) -> None:
        self._setup = setup
        self._timeout = timedelta(seconds=timeout_s)

    def new(self, library: str) -> dist.ProcessGroup:
        """Of all ranks, which must all ask in the same order."""
        if library == "nccl":
            if self._setup.device.type != "cuda":
                raise CannotStart("nccl needs a GPU, and this back end uses none")
            pose_as_host(self._setup)
        if not dist.is_initialized():
            self._setup.join("gloo")
        group: dist.ProcessGroup = dist.new_group(backend=library, timeout=self._timeout)
        return group

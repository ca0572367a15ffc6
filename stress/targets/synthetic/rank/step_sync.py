"""The collectives of DP-attention: every rank's count in each step, and a group's all-reduce."""

from datetime import timedelta

import torch
import torch.distributed as dist

from stress.backends.collective.direct import pose_as_host
from stress.backends.protocol import Setup
from stress.scenario.serving import Scheduler
from stress.traffic.plan import Step


class BatchMismatch(Exception):
    """The ranks do not agree on a step, or a batch breaks a rule of the scheduler."""


class StepSync:
    def __init__(self, setup: Setup, scheduler: Scheduler, timeout_s: float) -> None:
        attention_tp = scheduler.attention_tp
        self._rank, self._size = setup.rank, attention_tp
        self._by_all_reduce = scheduler.syncs_by_all_reduce
        if not dist.is_initialized():
            setup.join("gloo")
        timeout = timedelta(seconds=timeout_s)
        # On the CPU, as the engines have it, and in a group that no exchange can get into.
        self._everyone = dist.new_group(backend="gloo", timeout=timeout)
        if attention_tp > 1:
            library = "nccl" if setup.device.type == "cuda" else "gloo"
            if library == "nccl":
                pose_as_host(setup)
            self._group, _ = dist.new_subgroups(attention_tp, timeout=timeout, backend=library)

    def agree_on(self, step: Step) -> None:
        """Each rank says what it is about to run. All of that must be what this rank planned."""
        by_group = [
            (step.index, batch.tokens, batch.requests, len(batch.prefills), padded)
            for batch, padded in zip(step.batches, step.padded, strict=True)
        ]
        planned = torch.tensor(by_group).repeat_interleave(self._size, dim=0)
        said = torch.zeros_like(planned)
        if self._by_all_reduce:
            said[self._rank] = planned[self._rank]
            dist.all_reduce(said, group=self._everyone)
        else:
            dist.all_gather(list(said), planned[self._rank], self._everyone)
        for rank in (said != planned).any(dim=1).nonzero()[:1, 0].tolist():
            raise BatchMismatch(
                f"rank {rank} has step, tokens, requests, prefills and padded tokens "
                f"{said[rank].tolist()}, where rank {self._rank} planned {planned[rank].tolist()}"
            )

    def all_reduce(self, addend: torch.Tensor) -> None:
        if addend.numel():
            dist.all_reduce(addend, group=self._group)

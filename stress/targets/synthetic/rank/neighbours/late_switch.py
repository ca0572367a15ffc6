"""Carries out a rank's `late_switch` faults: its tokens go where the last map had their experts."""

import torch

from stress.backends.protocol import Batch, Setup
from stress.faults.rank_fault import Trigger, rank_faults
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.injector import Injector
from stress.targets.synthetic.rank.work import Work
from stress.traffic.placement import ExpertMap, sources


class LateSwitches:
    """On such a rank every batch goes through a table, so one graph serves all steps."""

    def __init__(self, scenario: Scenario, setup: Setup, injector: Injector, work: Work) -> None:
        self._injector, self._work, self._per_rank = injector, work, setup.experts_per_rank
        own = rank_faults(scenario.faults, setup.rank).items()
        self._first_steps = {i: fault.step for i, fault in own if fault.trigger is Trigger.SWITCH}
        # For each fault, where each slot's tokens are sent instead.
        self._unchanged = torch.arange(setup.num_experts, device=setup.device)
        self._instead = {index: self._unchanged.clone() for index in self._first_steps}
        self._behind: set[int] = set()

    def route(self, batch: Batch) -> None:
        for index, instead in self._instead.items():
            stale = instead[batch.topk_idx]
            self._injector.fired_if(index, (stale != batch.topk_idx).any().view(1))
            batch.topk_idx.copy_(stale)

    def switched(self, step: int, old: ExpertMap, new: ExpertMap) -> None:
        for index, first_step in self._first_steps.items():
            if first_step <= step and not self._injector.has_fired(index):
                self._instead[index].copy_(torch.from_numpy(sources(old, new, self._per_rank)))
                self._behind.add(index)

    def catch_up(self) -> None:
        """The rank switches after the first step in which one of its tokens went astray."""
        if self._behind:
            self._work.drain()
        for index in [index for index in self._behind if self._injector.has_fired(index)]:
            self._instead[index].copy_(self._unchanged)
            self._behind.remove(index)

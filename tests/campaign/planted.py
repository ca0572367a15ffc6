"""Gloo with bugs that show only in some runs, for campaigns to find.

Name one as a scenario's back end: `tests.campaign.planted:AllThree`.
"""

import dataclasses
import random
import time

import torch

from stress.backends.collective.direct import GlooDirect


class AltersAtCapacity(GlooDirect):
    """The last row of a batch of exactly `max_tokens_per_rank` loses a bit on its way."""

    def dispatch(self, batch):
        if len(batch.x) == self.setup.max_tokens:
            batch = dataclasses.replace(batch, x=batch.x.clone())
            batch.x.view(torch.uint8)[-1, -2] ^= 1
        return super().dispatch(batch)


class HangsWhenEmpty(GlooDirect):
    """A rank with no tokens never returns from dispatch. Mind `deadlines.warmup`."""

    def dispatch(self, batch):
        while not len(batch.x):
            time.sleep(60)
        return super().dispatch(batch)


class StaleNowAndThen(GlooDirect):
    """At random, once in `backend_options.one_in` (500) dispatches, rank 0 gets an old row."""

    def __init__(self, setup):
        super().__init__(setup)
        self.chance = 1 / setup.options.get("one_in", 500) if setup.rank == 0 else 0
        self.old_row = None
        self.is_due = False

    def dispatch(self, batch):
        arrived = super().dispatch(batch)
        # As with a race, the scenario's seed has no say.
        self.is_due |= random.SystemRandom().random() < self.chance
        return lambda: self.spoil(arrived())

    def spoil(self, received):
        if len(received.x):
            rows = received.x.view(torch.uint8)
            old_row, self.old_row = self.old_row, rows[0].clone()
            if self.is_due and old_row is not None:
                rows[0], self.is_due = old_row, False
        return received


class AllThree(HangsWhenEmpty, AltersAtCapacity, StaleNowAndThen):
    pass


class StaleWithReuse(StaleNowAndThen):
    """Takes any options, and is sound unless `reuse_buffers` is true."""

    def __init__(self, setup):
        super().__init__(setup)
        self.chance *= bool(setup.options.get("reuse_buffers"))


class Slowed(GlooDirect):
    """Each call takes longer by `backend_options.slowdown` of its own time."""

    def dispatch(self, batch):
        return self.stretched(super().dispatch, batch)

    def combine(self, rows, batch, received):
        return self.stretched(super().combine, rows, batch, received)

    def stretched(self, call, *arguments):
        began = time.perf_counter()
        result = call(*arguments)()
        # Spinning would take the processor from the peers, and slow them by more than this.
        time.sleep((time.perf_counter() - began) * self.setup.options["slowdown"])
        return lambda: result


class Paced(Slowed):
    """As over a link that is slower than the host: no call takes under 10 ms, and the slowdown."""

    def stretched(self, call, *arguments):
        end = time.perf_counter() + 0.010 * (1 + self.setup.options["slowdown"])
        result = call(*arguments)()
        time.sleep(max(0, end - time.perf_counter()))
        return lambda: result


class KeepsTheOldMap(GlooDirect):
    """The last rank routes by the old expert map in the first dispatch after each switch."""

    def __init__(self, setup):
        super().__init__(setup)
        self.is_late = setup.rank == setup.num_ranks - 1
        self.expert_map, self.is_behind = None, False

    def experts_moved(self, physical_to_logical):
        old, self.expert_map = self.expert_map, list(physical_to_logical)
        if old is not None and self.is_late:
            self.old_slots = torch.tensor([old.index(expert) for expert in self.expert_map])
            self.is_behind = True

    def dispatch(self, batch):
        if self.is_behind:
            self.is_behind = False
            batch = dataclasses.replace(batch, topk_idx=self.old_slots[batch.topk_idx])
        return super().dispatch(batch)


class AllFour(KeepsTheOldMap, AllThree):
    pass


class AllKeepTheOldMap(KeepsTheOldMap):
    def __init__(self, setup):
        super().__init__(setup)
        self.is_late = True

"""What each fault on the soft NIC does to the requests that it meets."""

import math

import numpy as np

from stress.faults.actions.soft_nic import LinkOutage, RequestOrder, SoftNicOrder
from stress.scenario.topology import Topology
from stress.softnic.queues import UNLIMITED, Mask, Queues, RequestKind, Treatment


class Rule:
    """One fault, from when it is armed. Its `duration` counts from the first request it meets."""

    def __init__(self, queues: Queues, chosen: Mask, duration_s: float | None) -> None:
        self._queues, self._chosen = queues, chosen
        self._duration_s = duration_s or math.inf
        self._first_met_s: float | None = None
        self.is_over = False

    @property
    def has_acted(self) -> bool:
        return self._first_met_s is not None

    def before_pass(self, now_s: float) -> None:
        """Adds its orders to the records."""
        self.is_over |= self._age_s(now_s) >= self._duration_s
        if not self.is_over:
            self._give_orders(now_s)

    def after_pass(self, now_s: float) -> None:
        if not self.is_over and self._met_a_request() and self._first_met_s is None:
            self._first_met_s = now_s

    def unanswered(self) -> Mask:
        """The queue pairs whose packets went out in the last pass and got no acknowledgement."""
        return np.zeros(len(self._queues), np.bool_)

    def _age_s(self, now_s: float) -> float:
        return 0.0 if self._first_met_s is None else now_s - self._first_met_s

    def _give_orders(self, now_s: float) -> None:
        raise NotImplementedError

    def _met_a_request(self) -> bool:
        raise NotImplementedError


class _LinkDown(Rule):
    """`partition` and `flap`. A reliable connection resends until the link is back."""

    def __init__(self, queues: Queues, order: LinkOutage, topology: Topology) -> None:
        size, chosen = topology.ranks_per_node, np.zeros(len(queues), np.bool_)
        for source, target in order.paths:
            chosen |= (queues.source // size == source) & (queues.target // size == target)
        super().__init__(queues, chosen, order.duration_s)
        self._cycle_s = order.cycle_s
        self._is_down = False

    def unanswered(self) -> Mask:
        return self._chosen & self._queues.waiting & (self._is_down and not self.is_over)

    def _give_orders(self, now_s: float) -> None:
        cycle_s = self._cycle_s
        self._is_down = cycle_s is None or self._age_s(now_s) % sum(cycle_s) < cycle_s[0]
        if self._is_down:
            self._queues.records["allowance"][self._chosen] = 0

    def _met_a_request(self) -> bool:
        return bool(self.unanswered().any())


class _OnRequests(Rule):
    """Lets `after` matching requests pass, and then acts on `count` of them.

    The engine serves all queue pairs at once, and shares nothing among them. So they stop at a
    matching request, and what is left of the count is shared out among those that have stopped.
    """

    def __init__(self, queues: Queues, order: RequestOrder) -> None:
        chosen = queues.between(order.from_rank, order.to_rank)
        if order.qps is not None:
            chosen &= np.isin(queues.qp, order.qps)
        super().__init__(queues, chosen, order.duration_s)
        operations = [order.op in (None, operation.name.lower()) for operation in RequestKind]
        # By queue pair and operation, as the records' orders are.
        self._matching: Mask = np.outer(chosen, operations)
        self._to_pass = order.after
        self._granted = np.zeros(self._matching.shape, np.int64)

    def _give_orders(self, now_s: float) -> None:
        if self._to_pass:
            self._share_out(self._to_pass)
        else:
            self._act()

    def _met_a_request(self) -> bool:
        if self._to_pass:
            self._to_pass -= self._used()
            return False
        return self._acted()

    def _stopped(self) -> Mask:
        return self._matching & self._queues.records["stopped_at"].astype(np.bool_)

    def _share_out(self, count: int) -> Mask:
        """Returns those that got a share. One that something else keeps waiting gets none."""
        records = self._queues.records
        ready = np.flatnonzero(self._stopped() & (records["allowance"] > 0))
        self._granted[:] = 0
        if len(ready):
            each, rest = divmod(count, len(ready))
            self._granted.flat[ready] = each + (np.arange(len(ready)) < rest)
        records["allowance"][self._matching] = self._granted[self._matching]
        self._sent_before = records["sent"].copy()
        return self._granted > 0

    def _used(self) -> int:
        return int((self._queues.records["sent"] - self._sent_before)[self._granted > 0].sum())

    def _act(self) -> None:
        raise NotImplementedError

    def _acted(self) -> bool:
        raise NotImplementedError


class _Stall(_OnRequests):
    """A stalled request keeps everything behind it waiting, so `count` is of queue pairs."""

    def __init__(self, queues: Queues, order: RequestOrder) -> None:
        super().__init__(queues, order)
        self._count = order.count or UNLIMITED

    def _act(self) -> None:
        self._queues.records["allowance"][self._matching] = 0

    def _acted(self) -> bool:
        caught = np.flatnonzero(self._stopped().any(axis=1))
        if len(caught) >= self._count:
            self._matching[~np.isin(np.arange(len(self._queues)), caught[: self._count])] = False
        return len(caught) > 0


class _Damage(_OnRequests):
    """`rdma_drop` and `rdma_corrupt`."""

    def __init__(self, queues: Queues, order: RequestOrder) -> None:
        super().__init__(queues, order)
        self._left = order.count or (UNLIMITED if order.duration_s else 1)
        self._bit = order.bit if order.action == "corrupt" else None

    def _act(self) -> None:
        records, granted = self._queues.records, self._share_out(self._left)
        records["treatment"][granted] = Treatment.DROP if self._bit is None else Treatment.CORRUPT
        records["flipped_bit"][granted] = self._bit or 0

    def _acted(self) -> bool:
        used = self._used()
        self._left -= used
        self.is_over = self._left == 0
        return used > 0


def rule_for(order: SoftNicOrder, queues: Queues, topology: Topology) -> Rule:
    if isinstance(order, LinkOutage):
        return _LinkDown(queues, order, topology)
    return _Stall(queues, order) if order.action == "stall" else _Damage(queues, order)

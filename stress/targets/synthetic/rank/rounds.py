"""One step: the library's calls in order, the markers around them and the faults before them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch

from stress.backends.protocol import Batch, Exchange, Received
from stress.kinds import Phase
from stress.markers.position import Point
from stress.scenario.neighbours import When
from stress.targets.synthetic.rank.injector import Due, Injector
from stress.targets.synthetic.rank.work import Work

if TYPE_CHECKING:
    from stress.targets.synthetic.rank.neighbours.rebalance import Rebalancer
    from stress.targets.synthetic.rank.neighbours.side_traffic import Side

T = TypeVar("T")


class Rounds:
    def __init__(self, exchange: Exchange, work: Work, injector: Injector, overlap: bool) -> None:
        self._exchange = exchange
        self._work = work
        self._injector = injector
        self._round = self._two_batches if overlap else self._one_batch
        self._layer = 0
        self._checked = True
        self._due: Due = ()
        self._side: Side | None = None
        self._rebalancer: Rebalancer | None = None

    def add_neighbours(self, side: "Side | None", rebalancer: "Rebalancer | None") -> None:
        """They take part in every round from now on."""
        self._side, self._rebalancer = side, rebalancer

    def step(self, layers: int, checked: bool, due: Due = (), replayed: bool = False) -> None:
        self._checked, self._due = checked, due
        if replayed:
            self._work.mark(0, Point.REPLAY_ENTER)
        for self._layer in range(layers):
            self._round()
        if replayed:
            self._mark(Point.REPLAY_EXIT)
        self._work.end_step()

    def _one_batch(self) -> None:
        batch = self._prepare(0)
        received = self._first_dispatch(batch)
        if received is None:
            return
        rows = self._first_experts(received)
        self._end_side_traffic()
        if self._skips_combine(rows, received):
            return
        combined = self._call(
            Point.COMBINE_ENTER,
            lambda: self._exchange.combine(rows, batch, received)(),
            Point.COMBINE_EXIT,
        )
        self._verify(0, batch, received, rows, combined)

    def _two_batches(self) -> None:
        """Each batch's experts run while the other batch is in flight."""
        exchange, call = self._exchange, self._call
        batch, other = self._prepare(0), self._prepare(1)
        received = self._first_dispatch(batch)
        if received is None:
            return
        arriving = call(
            Point.DISPATCH_ENTER_B, lambda: exchange.dispatch(other), Point.DISPATCH_LAUNCHED_B
        )
        rows = self._first_experts(received)
        other_received = call(Point.DISPATCH_AWAIT_B, arriving, Point.DISPATCH_EXIT_B)
        self._end_side_traffic()
        if self._skips_combine(rows, received):
            return
        returning = call(
            Point.COMBINE_ENTER,
            lambda: exchange.combine(rows, batch, received),
            Point.COMBINE_LAUNCHED,
        )
        other_rows = self._experts(Point.EXPERTS_ENTER_B, other_received, Point.EXPERTS_EXIT_B)
        combined = call(Point.COMBINE_AWAIT, returning, Point.COMBINE_EXIT)
        self._verify(0, batch, received, rows, combined)
        combined = call(
            Point.COMBINE_ENTER_B,
            lambda: exchange.combine(other_rows, other, other_received)(),
            Point.COMBINE_EXIT_B,
        )
        self._verify(1, other, other_received, other_rows, combined)

    def _prepare(self, microbatch: int) -> Batch:
        batch = self._work.prepare(self._layer, microbatch)
        if self._rebalancer is not None:
            self._work.flush()
            self._rebalancer.route(batch)
        return batch

    def _first_dispatch(self, batch: Batch) -> Received | None:
        if self._skips(Phase.DISPATCH):
            return None
        self._tamper("sent", Phase.DISPATCH, batch.x)
        if self._side is not None:
            self._tamper("sent", Phase.SIDE_TRAFFIC, self._side.prepare())

        def dispatch() -> Received:
            # Inside the markers, so that no kernel of ours has to start between the two.
            self._start_side_traffic(When.BEFORE)
            arriving = self._exchange.dispatch(batch)
            self._start_side_traffic(When.DURING)
            return arriving()

        received = self._call(Point.DISPATCH_ENTER, dispatch, Point.DISPATCH_EXIT)
        self._start_side_traffic(When.AFTER)
        self._tamper("received", Phase.DISPATCH, received.x, received.counts, received.scales)
        return received

    def _start_side_traffic(self, now: When) -> None:
        if self._side is not None and self._side.when is now:
            self._work.flush()
            self._side.start()

    def _end_side_traffic(self) -> None:
        if self._side is not None:
            self._skips(Phase.SIDE_TRAFFIC)
            self._mark(Point.SIDE_ENTER)
            self._work.flush()
            self._side.join()
            self._mark(Point.SIDE_EXIT)
            self._work.flush()
            self._side.check()

    def _first_experts(self, received: Received) -> torch.Tensor:
        if self._skips(Phase.EXPERTS):
            return torch.zeros_like(received.x, dtype=torch.bfloat16)
        return self._experts(Point.EXPERTS_ENTER, received, Point.EXPERTS_EXIT)

    def _experts(self, enter: Point, received: Received, leave: Point) -> torch.Tensor:
        self._mark(enter)
        rows = self._work.experts(self._layer, enter.microbatch, received, self._checked)
        self._mark(leave)
        return rows

    def _skips_combine(self, rows: torch.Tensor, received: Received) -> bool:
        if self._skips(Phase.COMBINE):
            return True
        self._tamper("sent", Phase.COMBINE, rows, received.counts)
        return False

    def _verify(
        self,
        microbatch: int,
        batch: Batch,
        received: Received,
        rows: torch.Tensor,
        combined: torch.Tensor,
    ) -> None:
        if microbatch == 0:
            self._tamper("received", Phase.COMBINE, combined)
        if self._checked:
            self._work.verify(self._layer, microbatch, batch, received, rows, combined)

    def _call(self, enter: Point, call: Callable[[], T], leave: Point) -> T:
        self._mark(enter)
        self._work.flush()
        result = call()
        self._mark(leave)
        return result

    def _mark(self, point: Point) -> None:
        self._work.mark(self._layer, point)

    def _skips(self, phase: Phase) -> bool:
        return bool(self._due) and self._injector.fire(self._due, phase, self._layer)

    def _tamper(
        self,
        side: str,
        phase: Phase,
        rows: torch.Tensor,
        counts: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
    ) -> None:
        if self._due:
            self._injector.tamper(self._due, side, phase, self._layer, rows, counts, scales)

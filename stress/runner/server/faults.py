"""Fires a server's faults at their times."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from stress.errors import CannotStart
from stress.faults.actions.process import FaultProcess, FaultUpdate
from stress.faults.cluster_fault import cluster_faults
from stress.faults.rank_fault import RankFault
from stress.runner.active_faults import ActiveFault, active_faults
from stress.runner.fault_tracker import FaultTracker, TrackedFault
from stress.runner.server.nodes import ServerNodes
from stress.runner.server.requests import Request, RequestBook, Role, random_prompt
from stress.runner.server.watch import Watch
from stress.scenario.schema import Scenario
from stress.targets.server_reports import RankOrder

if TYPE_CHECKING:
    from stress.runner.server.layout import Layout


class AgentFault:
    """The `ActiveFault` that a node's agent applies to one of its ranks."""

    def __init__(self, index: int, node: int, nodes: ServerNodes) -> None:
        self._index, self._node, self._nodes = index, node, nodes
        self._is_ended = False

    def start(self) -> None:
        self._nodes.fleet.call("inject", {self._node: [self._index]}, timeout_s=0)

    def updates(self) -> list[FaultUpdate]:
        updates = self._nodes.fault_updates.pop(self._index, [])
        # On a node that is gone, the fault ends with the server.
        is_gone = self._is_ended and self._node in self._nodes.fleet.lost
        return updates or [FaultUpdate("undone")] * is_gone

    def end(self) -> None:
        self._is_ended = True
        self._nodes.fleet.call("ask", {self._node: ["undo", self._index]}, timeout_s=0)


class AddedRequest:
    """The `ActiveFault` that is one more request. It has fired once that is sent."""

    def __init__(self, request: Request, book: RequestBook, now_s: Callable[[], float]) -> None:
        self._request, self._book, self._now_s = request, book, now_s
        self._is_told = self._is_ended = False

    def start(self) -> None:
        self._request.due_s = self._now_s()
        self._book.submit([self._request])

    def updates(self) -> list[FaultUpdate]:
        updates = []
        if self._request.is_sent and not self._is_told:
            self._is_told = True
            updates.append(FaultUpdate("fired"))
        return updates + [FaultUpdate("undone")] * bool(self._is_ended or self._request.ending)

    def end(self) -> None:
        self._is_ended = True


class TimedFaults(FaultTracker):
    def __init__(self, scenario: Scenario, watch: Watch, allow_commands: bool) -> None:
        """Raises `CannotStart` if a fault cannot act on this server."""
        super().__init__(watch.record)
        self._scenario, self._watch = scenario, watch
        self._orders: dict[int, list[RankOrder]] = {}
        nodes, on_nodes = watch.nodes, cluster_faults(scenario.faults)
        chosen = active_faults(scenario, nodes.fleet, None, allow_commands) if nodes else {}
        for index, fault in enumerate(scenario.faults):
            if isinstance(fault, RankFault):
                self._arm(self._on_a_rank(index, fault))
                continue
            active, order = chosen.get(index), on_nodes[index].process_order()
            if active is None and order is not None:
                active = FaultProcess(order)
            assert active is not None
            self._arm(TrackedFault(index, fault, active, on_nodes[index].nodes(scenario.topology)))
        if nodes is not None:
            armed = {node: ("arm", orders) for node, orders in self._orders.items()}
            nodes.fleet.call("ask", armed, scenario.deadlines.placement)

    @property
    def have_all_begun(self) -> bool:
        """A fault inside a rank has begun once it is ordered, though it may never fire."""
        entries = self._tracked.values()
        return all(e.settled or (e.started and isinstance(e.active, AgentFault)) for e in entries)

    def tick(self, load_s: float) -> None:
        """`load_s` is the time since the load began."""
        # A fault must not take the credit for a stall that began without it.
        is_stalling = not self._started and self._watch.book.waited_s > self._watch.deadline_s / 2
        may_fire = not (self._record.observations or is_stalling)
        for entry in self._tracked.values():
            self._listen(entry)
            if may_fire and not entry.started and load_s >= (entry.fault.at or 0):
                self._fire(entry)

    def _pause(self) -> None:
        if (nodes := self._watch.nodes) is None:
            super()._pause()
            return
        for report in nodes.fleet.poll():
            nodes.take(report)

    def _on_a_rank(self, index: int, fault: RankFault) -> TrackedFault:
        nodes, watch = self._watch.nodes, self._watch
        layout: Layout | None = nodes.layout if nodes else None
        count = len(layout.ranks) if layout else self._url_dp_size
        if fault.rank >= count:
            raise CannotStart(
                f"faults[{index}] is on rank {fault.rank}, and the last rank is {count - 1}"
            )
        rank = layout.ranks[fault.rank] if layout else None
        active: ActiveFault
        if fault.added_request is not None:
            tokens, output = fault.added_request
            dp_size = layout.dp_size if layout else count
            request = Request(
                role=Role.LONG_CONTEXT,
                prompt=random_prompt(tokens, self._scenario.seed, 3, index),
                output=output,
                due_s=0.0,
                dp_rank=None if dp_size == 1 else rank.dp_rank if rank else fault.rank,
            )
            active = AddedRequest(request, watch.book, watch.record.now_s)
        else:
            assert nodes is not None and rank is not None and fault.server_action is not None
            order = RankOrder(
                fault=index,
                pid=rank.pid,
                action=fault.server_action,
                phase=fault.phase,
                duration_s=getattr(fault, "duration", None),
            )
            self._orders.setdefault(rank.node, []).append(order)
            active = AgentFault(index, rank.node, nodes)
        return TrackedFault(index, fault, active, [rank.node] if rank else [])

    @property
    def _url_dp_size(self) -> int:
        assert self._scenario.server is not None
        return self._scenario.server.dp_size or 1

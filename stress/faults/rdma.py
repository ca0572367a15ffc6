"""`rdma_stall`, `rdma_drop` and `rdma_corrupt`: the soft NIC mistreats RDMA requests."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from stress.faults.actions.soft_nic import RequestOrder
from stress.faults.base import Effect, Keys, Symptom, TrialDraw
from stress.faults.cluster_fault import ClusterFault
from stress.fields.problems import FieldError, require_below
from stress.fields.units import AnyCase, Count, Index, Seconds, parse_count
from stress.kinds import FailureKind

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario
    from stress.scenario.topology import Topology


class RdmaFault(ClusterFault):
    """Acts on the requests that one rank posts to another."""

    server_access = None

    from_rank: Index
    to_rank: Index
    # Which of the queue pairs between the two, counted from 0. Default: all.
    qps: Annotated[list[Index], Field(min_length=1)] | None = None
    op: Annotated[Literal["write", "atomic"], AnyCase] | None = None
    # This many matching requests pass first.
    after: Annotated[Index, Field(le=2**40)] = 0
    count: Annotated[Count, Field(le=2**40)] | None = None
    # It counts from the first request that it meets.
    duration: Seconds | None = None

    def check_against(self, scenario: Scenario) -> None:
        if not scenario.topology.has_soft_nic:
            raise FieldError(
                ("kind",), f"{self.kind} acts on the soft NIC: set topology.rdma: soft"
            )
        super().check_against(scenario)
        for field in ("from_rank", "to_rank"):
            require_below((field,), getattr(self, field), scenario.topology.ranks, "rank")
        if self.to_rank not in (peers := scenario.rdma_peers(self.from_rank)):
            raise FieldError(
                ("to_rank",),
                f"rank {self.from_rank} sends nothing to rank {self.to_rank} over RDMA. "
                f"It sends to {', '.join(map(str, peers))}.",
            )

    def nodes(self, topology: Topology) -> list[int]:
        return sorted({topology.node_of(self.from_rank), topology.node_of(self.to_rank)})

    @classmethod
    def draw_target(cls, draw: TrialDraw, when: Keys) -> Keys:
        scenario, given, random = draw.scenario, draw.given, draw.random
        if not scenario.topology.has_soft_nic:
            raise FieldError(("faults",), "an RDMA fault needs topology.rdma: soft")
        # If one rank sends to another, the other sends to it too.
        ends = ("to_rank", "from_rank") if "to_rank" in given else ("from_rank", "to_rank")
        one = parse_count(given.get(ends[0], random.randrange(scenario.topology.ranks)))
        return dict(zip(ends, (one, random.choice(scenario.rdma_peers(one))), strict=True))

    def _order(self, action: Literal["stall", "drop", "corrupt"], bit: int = 0) -> RequestOrder:
        keys = self.model_dump(include={"from_rank", "to_rank", "qps", "op", "after", "count"})
        return RequestOrder(action=action, duration_s=self.duration, bit=bit, **keys)


class RdmaStall(RdmaFault):
    """Queue pairs stop at a request, for `duration` if there is one. Soft NIC only."""

    effect = Effect.LETHAL
    expected_failure = FailureKind.STALL

    kind: Literal["rdma_stall"]

    def soft_nic_order(self, topology: Topology) -> RequestOrder:
        return self._order("stall")

    def can_cause(self, symptom: Symptom) -> bool:
        return symptom.can_follow_a_wait(self.duration)


class RdmaDrop(RdmaFault):
    """A request completes and never arrives. Soft NIC only."""

    kind: Literal["rdma_drop"]

    def soft_nic_order(self, topology: Topology) -> RequestOrder:
        return self._order("drop")


class RdmaCorrupt(RdmaFault):
    """A request arrives with one `bit` flipped. Soft NIC only."""

    kind: Literal["rdma_corrupt"]
    # Modulo the request's length. The default is a high exponent bit of a BF16 or FP8 element.
    bit: Index = 814

    def soft_nic_order(self, topology: Topology) -> RequestOrder:
        return self._order("corrupt", self.bit)

"""The faults that act inside a route of the `gloo` and `nccl` back ends."""

from typing import TYPE_CHECKING, Literal

from stress.scenario.problems import FieldError, require_below
from stress.scenario.units import Index, Section

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class Drop(Section):
    """On route `rail`, `from_rank`'s messages to `to_rank` vanish after the count exchange."""

    kind: Literal["drop"]
    from_rank: Index
    to_rank: Index
    step: Index = 0

    def check_against(self, scenario: "Scenario") -> None:
        if scenario.route != "rail":
            raise FieldError(("kind",), "drop acts on the hops of route: rail")
        for field in ("from_rank", "to_rank"):
            require_below((field,), getattr(self, field), scenario.topology.ranks, "rank")
        if self.from_rank == self.to_rank:
            raise FieldError(("to_rank",), "a rank sends no message to itself")
        topology = scenario.topology
        first = topology.ranks_of(topology.node_of(self.to_rank)).start
        forwarder = first + self.from_rank % topology.ranks_per_node
        if forwarder not in (self.from_rank, self.to_rank):
            raise FieldError(
                ("to_rank",),
                f"rank {self.from_rank} reaches rank {self.to_rank} only through rank {forwarder}. "
                f"Drop {self.from_rank} to {forwarder}, or {forwarder} to {self.to_rank}.",
            )

"""`drop`: the messages of one hop of route `rail` are lost."""

from typing import TYPE_CHECKING, Literal

from stress.faults.base import Fault, Symptom
from stress.fields.problems import FieldError, require_below
from stress.fields.units import Index
from stress.kinds import Phase

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class Drop(Fault):
    """On route `rail`, `from_rank`'s messages to `to_rank` vanish after the count exchange."""

    can_be_drawn = False

    kind: Literal["drop"]
    from_rank: Index
    to_rank: Index
    step: Index = 0

    @property
    def layer(self) -> int:
        return 0

    @property
    def phase(self) -> Phase:
        return Phase.DISPATCH

    @property
    def firing_rank(self) -> int:
        return self.from_rank

    @property
    def dropped_receiver(self) -> int:
        return self.to_rank

    def can_cause(self, symptom: Symptom) -> bool:
        return symptom.can_follow_a_wait(None)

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

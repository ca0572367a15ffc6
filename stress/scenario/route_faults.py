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

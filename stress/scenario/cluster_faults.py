"""The faults that act on a node or on the data network between nodes."""

from typing import TYPE_CHECKING, Literal

from stress.scenario.problems import require_below
from stress.scenario.units import Index, Section

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class ClusterFault(Section):
    """Fires once every rank has finished the steps before `step`."""

    kind: str
    step: Index = 0

    def check_against(self, scenario: "Scenario") -> None:
        """Raise `FieldError`, with a path inside this fault, if it does not fit the scenario."""


class KillNode(ClusterFault):
    """SIGKILL for the node's agent and ranks."""

    kind: Literal["kill_node"]
    node: Index

    def check_against(self, scenario: "Scenario") -> None:
        require_below(("node",), self.node, scenario.topology.nodes, "node")


AnyClusterFault = KillNode

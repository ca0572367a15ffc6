"""The base of the faults that the driver fires, on a node or on the network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import model_validator

from stress.faults.actions.lab import LabRequest
from stress.faults.actions.process import ProcessOrder
from stress.faults.actions.soft_nic import SoftNicOrder
from stress.faults.base import Fault, ServerAccess, TrialDraw
from stress.fields.problems import FieldError, Path, require_below
from stress.fields.steps import ROUND_PHASES, START_PHASES
from stress.fields.units import AnyCase, Index
from stress.kinds import Phase

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario
    from stress.scenario.server import Server
    from stress.scenario.topology import Topology


class ClusterFault(Fault):
    """Fires when every rank is about to enter this step, layer and phase. The ranks wait for it.

    Its action is an order for the soft NIC, the lab or a helper process. Each of these undoes the
    fault even if the driver dies. The first that can act where the run is gets the order.
    """

    phases: ClassVar[tuple[Phase, ...]] = START_PHASES + ROUND_PHASES
    # Whether it runs commands from the scenario, which needs `--allow-commands`.
    runs_commands: ClassVar[bool] = False
    # Whether it changes the links between nodes, which needs a lab or the soft NIC.
    acts_on_links: ClassVar[bool] = False
    server_access: ClassVar[ServerAccess | None] = ServerAccess.PROCESSES

    step: Index = 0
    layer: Index = 0
    phase: Annotated[Phase, AnyCase] = Phase.DISPATCH

    def nodes(self, topology: Topology) -> list[int]:
        """The nodes that it acts on."""
        return sorted(self._named_nodes().values())

    def soft_nic_order(self, topology: Topology) -> SoftNicOrder | None:
        return None

    def lab_request(self, lab_nodes: Mapping[int, int]) -> LabRequest | None:
        """`lab_nodes` has the lab's number for each of the scenario's nodes that is in the lab."""
        return None

    def process_order(self) -> ProcessOrder | None:
        """The helper process runs on the fault's node, or beside the driver if it names none."""
        return None

    def check_against(self, scenario: Scenario) -> None:
        super().check_against(scenario)
        self._check_nodes(scenario)

    def check_on_server(self, scenario: Scenario, server: Server) -> None:
        super().check_on_server(scenario, server)
        if server.url is not None and self._named_nodes():
            raise FieldError(("node",), "a server that is given by its url has no nodes")
        self._check_nodes(scenario)

    def _check_nodes(self, scenario: Scenario) -> None:
        if self.acts_on_links and scenario.topology.nodes < 2:
            raise FieldError(("kind",), f"{self.kind} acts between nodes, and there is only one")
        for path, node in self._named_nodes().items():
            require_below(path, node, scenario.topology.nodes, "node")

    @classmethod
    def draw_phases(cls, draw: TrialDraw) -> list[Phase]:
        """Every rank sends its counts in dispatch, but a combine may have nothing to send."""
        return [Phase.DISPATCH]

    def _named_nodes(self) -> dict[Path, int]:
        node = getattr(self, "node", None)
        named: dict[Path, int] = {} if node is None else {("node",): node}
        link: list[int] = getattr(self, "link", None) or []
        return named | {("link", at): end for at, end in enumerate(link)}

    @model_validator(mode="after")
    def _fits_its_phase(self) -> ClusterFault:
        self.check_phase()
        return self


def cluster_faults(faults: Sequence[Fault]) -> dict[int, ClusterFault]:
    """The faults that the driver fires, by their index."""
    return {index: fault for index, fault in enumerate(faults) if isinstance(fault, ClusterFault)}


def require_two_nodes(draw: TrialDraw) -> None:
    if draw.scenario.topology.nodes < 2:
        raise FieldError(("faults",), f"{draw.kind} needs a second node, to tell which one it was")

"""The faults that act on a node or on the data network between nodes."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from stress.kinds import Phase
from stress.scenario.problems import FieldError, require_below
from stress.scenario.rank_faults import ROUND_PHASES, START_PHASES
from stress.scenario.units import AnyCase, Fraction, Index, Seconds, Section, quantity

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

PHASES = START_PHASES + ROUND_PHASES
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2.0**10, "mi": 2.0**20, "gi": 2.0**30}
_RATES = {f"{prefix}byte": scale for prefix, scale in _PREFIXES.items()}
_RATES |= {f"{prefix}bit": scale / 8 for prefix, scale in _PREFIXES.items()}


def parse_rate(value: Any) -> float:
    """Bytes per second. `B` is bytes and `b` bits, so `mb/s` and a bare number say neither."""
    text = re.sub(r"B(/s|ps)?$", "byte", str(value).strip())
    text = re.sub(r"(?i:bit(/s)?)$|(?<=[KMG])b(/s|ps)$|(?<=k)bps$", "bit", text)
    wanted = "a rate such as 10MB/s or 100Mbit/s"
    try:
        return quantity(text, _RATES, wanted)
    except ValueError:
        raise ValueError(f"expected {wanted}, got {value!r:.60}") from None


def _words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("expected a list of arguments, such as [ip, link, set, ib0, down]")
    if isinstance(value, list) and any("\0" in str(word) for word in value):
        raise ValueError("an argument cannot hold a NUL character")
    return [str(w) if type(w) is int else w for w in value] if isinstance(value, list) else value


Rate = Annotated[
    float,
    Field(ge=1, le=1e12),
    BeforeValidator(parse_rate),
    PlainSerializer(lambda rate: f"{rate:.12g}B/s", when_used="json"),
]
Arguments = Annotated[list[str], Field(min_length=1, max_length=1000), BeforeValidator(_words)]


class ClusterFault(Section):
    """Fires when every rank is about to enter this step, layer and phase. They wait for it."""

    kind: str
    step: Index = 0
    layer: Index = 0
    phase: Annotated[Phase, AnyCase] = Phase.DISPATCH

    def check_against(self, scenario: "Scenario") -> None:
        """Raise `FieldError`, with a path inside this fault, if it does not fit the scenario."""
        require_below(("layer",), self.layer, scenario.model.layers, "layer")
        if self.phase is Phase.GRAPH_CAPTURE and not scenario.workload.cuda_graph:
            raise FieldError(("phase",), "nothing is captured without workload.cuda_graph: true")
        for path, node in self._named_nodes().items():
            require_below(path, node, scenario.topology.nodes, "node")

    @property
    def nodes(self) -> list[int]:
        return sorted(self._named_nodes().values())

    def _named_nodes(self) -> dict[tuple[str | int, ...], int]:
        node = getattr(self, "node", None)
        named: dict[tuple[str | int, ...], int] = {} if node is None else {("node",): node}
        link: list[int] = getattr(self, "link", None) or []
        return named | {("link", at): end for at, end in enumerate(link)}

    @model_validator(mode="after")
    def _fits_its_phase(self) -> "ClusterFault":
        if self.phase not in PHASES:
            valid = ", ".join(PHASES)
            raise FieldError(
                ("phase",), f"{self.kind} cannot fire in {self.phase}. Valid: {valid}."
            )
        for field in ("step", "layer"):
            if self.phase in START_PHASES and getattr(self, field):
                raise FieldError((field,), f"{self.phase} comes before any step: leave {field} out")
        return self


class KillNode(ClusterFault):
    """SIGKILL for the node's agent and ranks; in a lab, for its raylet too."""

    kind: Literal["kill_node"]
    node: Index


class FreezeNode(ClusterFault):
    """SIGSTOP for the node's agent and ranks (in a lab, its raylet too), for `duration` if any."""

    kind: Literal["freeze_node"]
    node: Index
    duration: Seconds | None = None


class Command(ClusterFault):
    """Runs the operator's `inject`, and `heal` after `duration` or when the run ends."""

    kind: Literal["command"]
    inject: Arguments
    heal: Arguments
    # Where both run. None: beside the driver.
    node: Index | None = None
    duration: Seconds | None = None
    # For each of the two.
    timeout: Annotated[Seconds, Field(le=600)] = 30.0


class NetworkFault(ClusterFault):
    """Acts on one `link`, or on every link of a `node`, of a lab's data network or the soft NIC."""

    node: Index | None = None
    link: Annotated[list[Index], Field(min_length=2, max_length=2)] | None = None
    # Only what the node, or the link's first node, sends.
    one_way: bool = False
    duration: Seconds | None = None

    def paths(self, nodes: int) -> list[tuple[int, int]]:
        """The (from, to) directions that it acts on, in a cluster of this many nodes."""
        if self.link is not None:
            out = [(self.link[0], self.link[1])]
        else:
            assert self.node is not None
            out = [(self.node, other) for other in range(nodes) if other != self.node]
        return out if self.one_way else out + [(to, source) for source, to in out]

    def check_against(self, scenario: "Scenario") -> None:
        if scenario.topology.nodes < 2:
            raise FieldError(("kind",), f"{self.kind} acts between nodes, and there is only one")
        super().check_against(scenario)
        if scenario.topology.has_soft_nic:
            if not isinstance(self, Partition | Flap):
                raise FieldError(
                    ("kind",), f"{self.kind} acts on TCP. A soft link takes partition and flap."
                )
        elif scenario.backend_info.rdma_library is not None:
            raise FieldError(
                ("kind",),
                f"{self.kind} acts on TCP, and {scenario.backend} sends over NVLink and RDMA, "
                "which bypass the kernel. Use kind: command with your fabric's own tools, "
                "or topology.rdma: soft.",
            )

    @model_validator(mode="after")
    def _has_one_target(self) -> "NetworkFault":
        if (self.node is None) == (self.link is None):
            raise FieldError((), f"{self.kind} needs either node: N or link: [A, B]")
        if self.link is not None and self.link[0] == self.link[1]:
            raise FieldError(("link",), "a link joins two different nodes")
        return self


class Partition(NetworkFault):
    """Drops every packet, for `duration` if there is one. Lab or soft NIC."""

    kind: Literal["partition"]


class Loss(NetworkFault):
    """Drops a `fraction` of the packets, at random. Lab only."""

    kind: Literal["loss"]
    fraction: Annotated[Fraction, Field(ge=1e-6)]


class Throttle(NetworkFault):
    """Limits each direction of each link to `rate`. Lab only."""

    kind: Literal["throttle"]
    rate: Rate


class Flap(NetworkFault):
    """Drops every packet for `down`, passes them for `up`, and so on. Lab or soft NIC."""

    kind: Literal["flap"]
    # Changing a rule takes some milliseconds.
    down: Annotated[Seconds, Field(ge=0.05)] = 0.5
    up: Annotated[Seconds, Field(ge=0.05)] = 0.5


AnyNetworkFault = Partition | Loss | Throttle | Flap
AnyClusterFault = KillNode | FreezeNode | Command | AnyNetworkFault

"""`partition`, `loss`, `throttle` and `flap`: the links between nodes fail or slow down."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from stress.faults.actions.lab import LabRequest
from stress.faults.actions.soft_nic import LinkOutage
from stress.faults.base import BROKEN_CONNECTION, Effect, Keys, Symptom, TrialDraw
from stress.faults.cluster_fault import ClusterFault, require_two_nodes
from stress.fields.problems import FieldError
from stress.fields.units import Fraction, Index, Seconds, quantity
from stress.kinds import FailureKind

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario
    from stress.scenario.topology import Topology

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


Rate = Annotated[
    float,
    Field(ge=1, le=1e12),
    BeforeValidator(parse_rate),
    PlainSerializer(lambda rate: f"{rate:.12g}B/s", when_used="json"),
]


class NetworkFault(ClusterFault):
    """Acts on one `link`, or on every link of a `node`, of a lab's data network or the soft NIC."""

    effect = Effect.SLOWING
    acts_on_links = True

    node: Index | None = None
    link: Annotated[list[Index], Field(min_length=2, max_length=2)] | None = None
    # Acts only on what the node, or the link's first node, sends.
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

    def check_against(self, scenario: Scenario) -> None:
        super().check_against(scenario)
        if scenario.topology.has_soft_nic:
            if self.soft_nic_order(scenario.topology) is None:
                raise FieldError(
                    ("kind",), f"{self.kind} acts on TCP. A soft link takes partition and flap."
                )
        elif scenario.backend_info.uses_rdma:
            raise FieldError(
                ("kind",),
                f"{self.kind} acts on TCP, and {scenario.backend} sends over NVLink and RDMA, "
                "which bypass the kernel. Use kind: command with your fabric's own tools, "
                "or topology.rdma: soft.",
            )

    def can_cause(self, symptom: Symptom) -> bool:
        return symptom.kind in BROKEN_CONNECTION or symptom.can_follow_a_wait(self.duration)

    @classmethod
    def draw_target(cls, draw: TrialDraw, when: Keys) -> Keys:
        if draw.given.keys() & {"node", "link"}:
            return {}
        require_two_nodes(draw)
        nodes = draw.scenario.topology.nodes
        if draw.random.random() < 0.5:
            return {"link": draw.random.sample(range(nodes), 2)}
        return {"node": draw.below(nodes)}

    def _request(self, kind: Any, lab_nodes: Mapping[int, int], **settings: Any) -> LabRequest:
        paths = tuple((lab_nodes[a], lab_nodes[b]) for a, b in self.paths(len(lab_nodes)))
        return LabRequest(kind, paths=paths, duration_s=self.duration, **settings)

    @model_validator(mode="after")
    def _has_one_target(self) -> NetworkFault:
        if (self.node is None) == (self.link is None):
            raise FieldError((), f"{self.kind} needs either node: N or link: [A, B]")
        if self.link is not None and self.link[0] == self.link[1]:
            raise FieldError(("link",), "a link joins two different nodes")
        return self


class Partition(NetworkFault):
    """Drops every packet, for `duration` if there is one. Lab or soft NIC."""

    effect = Effect.LETHAL
    expected_failure = FailureKind.STALL

    kind: Literal["partition"]

    def soft_nic_order(self, topology: Topology) -> LinkOutage:
        return LinkOutage(self.paths(topology.nodes), self.duration)

    def lab_request(self, lab_nodes: Mapping[int, int]) -> LabRequest:
        return self._request(self.kind, lab_nodes)


class Loss(NetworkFault):
    """Drops a `fraction` of the packets, at random. Lab only."""

    kind: Literal["loss"]
    fraction: Annotated[Fraction, Field(ge=1e-6)]

    def lab_request(self, lab_nodes: Mapping[int, int]) -> LabRequest:
        return self._request(self.kind, lab_nodes, fraction=self.fraction)


class Throttle(NetworkFault):
    """Limits each direction of each link to `rate`. Lab only."""

    kind: Literal["throttle"]
    rate: Rate

    def lab_request(self, lab_nodes: Mapping[int, int]) -> LabRequest:
        return self._request(self.kind, lab_nodes, rate_bytes_per_s=self.rate)


class Flap(NetworkFault):
    """Drops every packet for `down`, passes them for `up`, and so on. Lab or soft NIC."""

    kind: Literal["flap"]
    # Changing a rule takes some milliseconds.
    down: Annotated[Seconds, Field(ge=0.05)] = 0.5
    up: Annotated[Seconds, Field(ge=0.05)] = 0.5

    def soft_nic_order(self, topology: Topology) -> LinkOutage:
        return LinkOutage(self.paths(topology.nodes), self.duration, (self.down, self.up))

    def lab_request(self, lab_nodes: Mapping[int, int]) -> LabRequest:
        return self._request(self.kind, lab_nodes, down_s=self.down, up_s=self.up)

"""`kill_node` and `freeze_node`: a whole node stops."""

import math
from collections.abc import Mapping
from typing import Literal

from stress.faults.actions.lab import LabRequest
from stress.faults.actions.process import ProcessOrder
from stress.faults.base import GIVING_UP, TIMEOUTS, Effect, Keys, Symptom, TrialDraw
from stress.faults.cluster_fault import ClusterFault, require_two_nodes
from stress.fields.steps import ROUND_PHASES
from stress.fields.units import Index, Seconds
from stress.kinds import FailureKind, Phase


class _NodeFault(ClusterFault):
    effect = Effect.LETHAL

    node: Index

    @classmethod
    def draw_target(cls, draw: TrialDraw, when: Keys) -> Keys:
        if "node" in draw.given:
            return {}
        require_two_nodes(draw)
        return {"node": draw.below(draw.scenario.topology.nodes)}

    @classmethod
    def expectation(cls, keys: Keys) -> Keys:
        return super().expectation(keys) | {"culprit": {"node": keys.get("node")}}


class KillNode(_NodeFault):
    """Kills the node's agent and ranks with SIGKILL; in a lab, its raylet too."""

    # A killed node shows in more than one way.
    expected_failure = None

    kind: Literal["kill_node"]

    @property
    def killed_node(self) -> int:
        return self.node

    def lab_request(self, lab_nodes: Mapping[int, int]) -> LabRequest:
        return LabRequest(self.kind, node=lab_nodes[self.node])

    def process_order(self) -> ProcessOrder:
        return ProcessOrder(kind=self.kind)

    def can_cause(self, symptom: Symptom) -> bool:
        return symptom.kind in (*TIMEOUTS, *GIVING_UP)

    @classmethod
    def draw_phases(cls, draw: TrialDraw) -> list[Phase]:
        return list(ROUND_PHASES)


class FreezeNode(_NodeFault):
    """Stops the node's agent and ranks (in a lab, its raylet too), for `duration` if any."""

    expected_failure = FailureKind.STALL

    kind: Literal["freeze_node"]
    duration: Seconds | None = None

    @property
    def frozen_node(self) -> int:
        return self.node

    @property
    def stall_s(self) -> float:
        return self.duration or math.inf

    def lab_request(self, lab_nodes: Mapping[int, int]) -> LabRequest:
        return LabRequest(self.kind, node=lab_nodes[self.node], duration_s=self.duration)

    def process_order(self) -> ProcessOrder:
        return ProcessOrder(kind=self.kind, duration_s=self.duration)

    def can_cause(self, symptom: Symptom) -> bool:
        return symptom.can_follow_a_wait(self.duration)

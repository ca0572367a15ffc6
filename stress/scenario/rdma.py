"""What a scenario can ask of the soft NIC: its faults, and the holds of `rdma_schedule`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, ValidationError, WrapValidator, model_validator

from stress.kinds import Phase
from stress.scenario.cluster_faults import ClusterFault
from stress.scenario.problems import FieldError, Nested, require_below
from stress.scenario.units import AnyCase, Count, Fraction, Index, Seconds, Section, fold_case

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

MAX_HOLDS = 1000


class RdmaFault(ClusterFault):
    """Acts on the requests that one rank posts to another."""

    from_rank: Index
    to_rank: Index
    # Which of the queue pairs between the two, counted from 0. Default: all.
    qps: Annotated[list[Index], Field(min_length=1)] | None = None
    op: Annotated[Literal["write", "atomic"], AnyCase] | None = None
    # This many matching requests pass first.
    after: Annotated[Index, Field(le=2**40)] = 0
    count: Annotated[Count, Field(le=2**40)] | None = None
    # From the first request that it meets.
    duration: Seconds | None = None

    def check_against(self, scenario: "Scenario") -> None:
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


class RdmaStall(RdmaFault):
    """Queue pairs stop at a request, for `duration` if there is one. Soft NIC only."""

    kind: Literal["rdma_stall"]


class RdmaDrop(RdmaFault):
    """A request completes and never arrives. Soft NIC only."""

    kind: Literal["rdma_drop"]


class RdmaCorrupt(RdmaFault):
    """A request arrives with one `bit` flipped. Soft NIC only."""

    kind: Literal["rdma_corrupt"]
    # Modulo the request's length. The default is a high exponent bit of a BF16 or FP8 element.
    bit: Index = 814


AnyRdmaFault = RdmaStall | RdmaDrop | RdmaCorrupt


class Hold(Section):
    """Keeps queue pairs waiting while their sender is in these calls. They lose nothing."""

    step: Index = 0
    layer: Index = 0
    phase: Annotated[Phase, AnyCase] = Phase.DISPATCH
    # Dispatches and combines, from that one on.
    calls: Annotated[Count, Field(le=2**40)] = 1
    # Each of these narrows the choice of queue pairs.
    from_rank: Index | None = None
    to_rank: Index | None = None
    # Modulo the number of queue pairs to one peer.
    qp: Index | None = None
    # `atomics` are the queue pairs that have carried no write.
    carrying: Annotated[Literal["data", "atomics"], AnyCase] | None = None
    # Drawn by `seed`.
    share: Fraction = 1.0
    seed: Index = 0
    # The longest that a request waits. Default: until the job cannot go on without it.
    passes: Annotated[Count, Field(le=2**40)] | None = None

    def check_against(self, scenario: "Scenario") -> None:
        require_below(("layer",), self.layer, scenario.model.layers, "layer")
        for field in ("from_rank", "to_rank"):
            require_below((field,), getattr(self, field) or 0, scenario.topology.ranks, "rank")

    @model_validator(mode="after")
    def _starts_in_a_call(self) -> "Hold":
        if self.phase not in (Phase.DISPATCH, Phase.COMBINE):
            raise FieldError(("phase",), "a hold starts in dispatch or in combine")
        if self.step >= 2**36:
            raise FieldError(("step",), "no run has that many steps")
        return self


def _schedule(value: Any, _: Any) -> Any:
    """A plain union would report each problem once for each of its members."""
    if not isinstance(value, list):
        if (name := fold_case(value)) not in ("prompt", "adversarial"):
            raise ValueError(f"expected prompt, adversarial or a list of holds, got {value!r:.60}")
        return name
    if not 0 < len(value) <= MAX_HOLDS:
        raise ValueError(f"expected 1 to {MAX_HOLDS:,} holds, or prompt for none")
    holds = []
    for index, item in enumerate(value):
        try:
            holds.append(Hold.model_validate(item))
        except ValidationError as error:
            raise Nested((index,), Hold, error) from None
    return holds


RdmaSchedule = Annotated[Literal["prompt", "adversarial"] | list[Hold], WrapValidator(_schedule)]

"""`rdma_schedule`: when the soft NIC keeps queue pairs waiting."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, WrapValidator, model_validator

from stress.fields.problems import FieldError, Nested, require_below
from stress.fields.units import AnyCase, Count, Fraction, Index, Section, fold_case
from stress.kinds import Phase
from stress.scenario.topology import Topology

MAX_HOLDS = 1000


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

    def check_against(self, topology: Topology, layers: int) -> None:
        require_below(("layer",), self.layer, layers, "layer")
        for field in ("from_rank", "to_rank"):
            require_below((field,), getattr(self, field) or 0, topology.ranks, "rank")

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

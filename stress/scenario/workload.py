"""`workload`: the batches that the ranks exchange, and for how long."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from stress.fields.problems import FieldError, one_or_many
from stress.fields.units import AnyCase, Count, Seconds, Section
from stress.scenario.neighbours import Idle, Rebalance, SideTraffic
from stress.scenario.routing import Routing, Uniform, non_negative
from stress.scenario.server import ServedRequests
from stress.scenario.serving import Compute, Scheduler

# These follow from how markers and row stamps are packed.
MAX_STEPS = 2**36
MAX_TOKENS = 2**20

DEFAULT_STEPS = 100
DEFAULT_TOKENS = 128


class Workload(Section):
    steps: Annotated[Count, Field(le=MAX_STEPS)] | None = None
    duration: Seconds | None = None
    tokens_per_rank: Annotated[int | list[int], one_or_many(non_negative)] = DEFAULT_TOKENS
    requests: ServedRequests | None = None
    scheduler: Scheduler | None = None
    compute: Compute | None = None
    max_tokens_per_rank: Annotated[Count, Field(le=MAX_TOKENS)] | None = None
    routing: Routing = Uniform()
    overlap: Annotated[Literal["none", "two_batch"], AnyCase] = "none"
    cuda_graph: bool = False
    check_every: Annotated[Count, Field(le=2**30)] = 1
    side_traffic: SideTraffic | None = None
    rebalance: Rebalance | None = None
    idle: Idle | None = None

    @property
    def microbatches(self) -> int:
        return 2 if self.overlap == "two_batch" else 1

    @model_validator(mode="before")
    @classmethod
    def _has_an_end(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("requests") is not None:
            # So that a resolved scenario spells them out.
            value = {"scheduler": {}, "compute": {}, **value}
        if isinstance(value, dict) and value.get("steps") is value.get("duration") is None:
            return {**value, "steps": DEFAULT_STEPS}
        return value

    @model_validator(mode="after")
    def _has_one_end(self) -> "Workload":
        if self.steps is not None and self.duration is not None:
            raise FieldError(("duration",), "give steps or duration, not both")
        return self

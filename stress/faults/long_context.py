"""`long_context`: one rank is given a very long prompt."""

from typing import Annotated, Literal

from stress.faults.base import Effect, ServerAccess, Symptom
from stress.faults.rank_fault import RankFault, Trigger
from stress.fields.units import AnyCase, Length
from stress.kinds import Phase


class LongContext(RankFault):
    """Puts a prompt of this many `tokens` at the head of the rank's queue."""

    phases = (Phase.ATTENTION,)
    effect = Effect.LOAD
    trigger = Trigger.PLAN
    server_access = ServerAccess.API

    kind: Literal["long_context"]
    phase: Annotated[Phase, AnyCase] = Phase.ATTENTION
    layer: Literal[0] = 0
    tokens: Length
    output: Length = 1

    @property
    def added_request(self) -> tuple[int, int]:
        return self.tokens, self.output

    def can_cause(self, symptom: Symptom) -> bool:
        """The system under test must bear this load, so a failure under it is a real one."""
        return False

    @classmethod
    def draws_layer(cls, phase: str) -> bool:
        return False

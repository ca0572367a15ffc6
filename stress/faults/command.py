"""`command`: the operator's own tools break something and heal it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stress.faults.actions.process import ProcessOrder
from stress.faults.base import Effect, ServerAccess
from stress.faults.cluster_fault import ClusterFault
from stress.fields.units import Index, Seconds
from stress.kinds import FailureKind


def _words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("expected a list of arguments, such as [ip, link, set, ib0, down]")
    if isinstance(value, list) and any("\0" in str(word) for word in value):
        raise ValueError("an argument cannot hold a NUL character")
    return [str(w) if type(w) is int else w for w in value] if isinstance(value, list) else value


Arguments = Annotated[list[str], Field(min_length=1, max_length=1000), BeforeValidator(_words)]


class Command(ClusterFault):
    """Runs the operator's `inject`, and `heal` after `duration` or when the run ends."""

    effect = Effect.LETHAL
    expected_failure = FailureKind.STALL
    runs_commands = True
    server_access = ServerAccess.API

    kind: Literal["command"]
    inject: Arguments
    heal: Arguments
    # Where both commands run. By default they run beside the driver.
    node: Index | None = None
    duration: Seconds | None = None
    # The time that each of the two commands may take.
    timeout: Annotated[Seconds, Field(le=600)] = 30.0

    @property
    def undo_timeout_s(self) -> float:
        return self.timeout

    def process_order(self) -> ProcessOrder:
        return ProcessOrder(
            kind=self.kind,
            duration_s=self.duration,
            inject=tuple(self.inject),
            heal=tuple(self.heal),
            timeout_s=self.timeout,
        )

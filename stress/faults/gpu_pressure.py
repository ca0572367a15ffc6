"""The faults that take GPU memory, multiprocessors or buffer room away from the library."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from stress.faults.base import Effect, Symptom
from stress.faults.rank_fault import GpuFault, RepeatingFault
from stress.fields.problems import FieldError
from stress.fields.steps import STEP_PHASES
from stress.fields.units import Count, Fraction, Seconds
from stress.kinds import FailureKind, Phase

if TYPE_CHECKING:
    from stress.faults.actions.gpu import GpuActions
    from stress.scenario.schema import Scenario

_MAX_SPIN_S = 600.0


class FillMemory(GpuFault):
    """Takes GPU memory until `level` of the card is in use, and keeps it."""

    fills_gpu_memory = True

    kind: Literal["fill_memory"]
    level: Fraction = 1.0

    def act_on_gpu(
        self, gpu: GpuActions, index: int, last: bool, note_fired: Callable[[], None]
    ) -> None:
        gpu.fill(self.level, note_fired)


class SmContention(RepeatingFault):
    """Keeps `sms` multiprocessors (default: all) busy from a side stream for `duration`."""

    phases = STEP_PHASES
    effect = Effect.SLOWING
    needs_gpu = True

    kind: Literal["sm_contention"]
    duration: Annotated[Seconds, Field(le=_MAX_SPIN_S)]
    sms: Annotated[Count, Field(le=4096)] | None = None

    @property
    def stall_s(self) -> float:
        return self.duration

    def act_on_gpu(
        self, gpu: GpuActions, index: int, last: bool, note_fired: Callable[[], None]
    ) -> None:
        gpu.contend(index, last, self.duration, self.sms)

    def can_cause(self, symptom: Symptom) -> bool:
        return self.wait_can_cause(symptom, self.duration)


class OverCapacity(GpuFault):
    """Hands the library `extra` more tokens than its buffer was made for."""

    phases = (Phase.DISPATCH,)
    effect = Effect.LETHAL
    expected_failure = FailureKind.EP_ASSERTION

    kind: Literal["over_capacity"]
    extra: Annotated[Count, Field(le=2**20)] = 1

    @property
    def excess_tokens(self) -> int:
        return self.extra

    def act_on_gpu(
        self, gpu: GpuActions, index: int, last: bool, note_fired: Callable[[], None]
    ) -> None:
        note_fired()
        gpu.oversend(self.extra)

    def check_against(self, scenario: Scenario) -> None:
        super().check_against(scenario)
        if not scenario.backend_info.has_token_capacity:
            raise FieldError(("kind",), f"{scenario.backend} has no token capacity to go over")

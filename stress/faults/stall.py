"""`freeze`, `hang` and `delay`: a rank keeps the others waiting."""

from __future__ import annotations

import math
import signal
import time
from typing import TYPE_CHECKING, Literal

from stress.faults.base import Effect, ServerAccess, Symptom
from stress.faults.rank_fault import RankFault, RepeatingFault
from stress.fields.units import Seconds
from stress.kinds import FailureKind

if TYPE_CHECKING:
    from stress.faults.actions.gpu import GpuActions


class _RankStall(RankFault):
    effect = Effect.LETHAL
    expected_failure = FailureKind.STALL

    duration: Seconds | None = None

    @property
    def stall_s(self) -> float:
        return self.duration or math.inf

    def can_cause(self, symptom: Symptom) -> bool:
        return self.wait_can_cause(symptom, self.duration)


class Freeze(_RankStall):
    """Stops the rank with SIGSTOP, and wakes it after `duration` if there is one."""

    server_access = ServerAccess.PROCESSES
    server_action = signal.SIGSTOP

    kind: Literal["freeze"]

    @property
    def thaw_after_s(self) -> float | None:
        return self.duration

    def act(self) -> None:
        signal.raise_signal(signal.SIGSTOP)


class Hang(_RankStall):
    """Makes the rank spin, with no signal, for `duration` or else for ever."""

    can_capture = True
    server_access = ServerAccess.PLUGIN
    server_action = "wait"

    kind: Literal["hang"]

    def act(self) -> None:
        end = time.monotonic() + self.stall_s
        while time.monotonic() < end:
            pass

    def enqueue(self, gpu: GpuActions, index: int, last: bool) -> None:
        gpu.spin(index, last, self.duration)


class Delay(RepeatingFault):
    """Makes the rank arrive `duration` late, in every step up to `until_step`."""

    effect = Effect.SLOWING
    can_capture = True
    server_access = ServerAccess.PLUGIN
    server_action = "wait"

    kind: Literal["delay"]
    duration: Seconds

    @property
    def stall_s(self) -> float:
        return self.duration

    def act(self) -> None:
        time.sleep(self.duration)

    def enqueue(self, gpu: GpuActions, index: int, last: bool) -> None:
        gpu.spin(index, last, self.duration)

    def can_cause(self, symptom: Symptom) -> bool:
        return self.wait_can_cause(symptom, self.duration)

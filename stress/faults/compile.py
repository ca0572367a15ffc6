"""`compile`: a rank meets a kernel for the first time, and compiles it while its peers wait."""

import time
from typing import Literal

from stress.errors import CannotStart
from stress.faults.base import Effect, Symptom
from stress.faults.rank_fault import RankFault
from stress.fields.steps import STEP_PHASES
from stress.fields.units import Seconds
from stress.kinds import Phase

# The kernel under way when `duration` ends is finished, and a busy host may take this long for it.
_ONE_KERNEL_S = 5.0


class Compile(RankFault):
    """Compiles a Triton kernel, or one after another for `duration`, and loads each on its GPU."""

    phases = (Phase.WARMUP, *STEP_PHASES)
    effect = Effect.SLOWING

    kind: Literal["compile"]
    duration: Seconds | None = None

    @property
    def stall_s(self) -> float:
        return self.duration or 0.0

    def prepare(self) -> None:
        """A compiler that is missing or broken must not pass for a rank that failed."""
        try:
            _compile_a_kernel()
        except Exception as error:
            said = f"{type(error).__name__}: {error}"
            raise CannotStart(f"fault compile needs Triton, which failed with {said}") from error

    def act(self) -> None:
        end = time.monotonic() + self.stall_s
        _compile_a_kernel()
        while time.monotonic() < end:
            _compile_a_kernel()

    def can_cause(self, symptom: Symptom) -> bool:
        return self.wait_can_cause(symptom, self.stall_s + _ONE_KERNEL_S)


def _compile_a_kernel() -> None:
    from stress.faults.actions.jit import compile_afresh

    compile_afresh()

"""`kill`: a rank's process dies."""

import os
import signal
from typing import Literal

from stress.faults.base import GIVING_UP, TIMEOUTS, Effect, ServerAccess, Symptom, TrialDraw
from stress.faults.rank_fault import RankFault
from stress.kinds import FailureKind, Phase


class Kill(RankFault):
    """Kills the rank with SIGKILL."""

    effect = Effect.LETHAL
    expected_failure = FailureKind.PROCESS_DIED
    server_access = ServerAccess.PROCESSES
    server_action = signal.SIGKILL

    kind: Literal["kill"]

    def act(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def can_cause(self, symptom: Symptom) -> bool:
        return symptom.kind in (*TIMEOUTS, *GIVING_UP)

    @classmethod
    def draw_phases(cls, draw: TrialDraw) -> list[Phase]:
        """A death is seen at once, so it is also cheap to try during start-up."""
        at_start = [] if draw.given.keys() & {"step", "layer"} else [Phase.INIT, Phase.WARMUP]
        return at_start + super().draw_phases(draw)

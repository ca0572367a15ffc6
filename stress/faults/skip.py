"""`skip`: a rank leaves out a call that the others make."""

from typing import Literal

from stress.faults.base import Effect
from stress.faults.rank_fault import RankFault
from stress.fields.steps import ROUND_PHASES
from stress.kinds import FailureKind


class Skip(RankFault):
    """Leaves out the call (a dispatch together with its combine) and carries on."""

    phases = ROUND_PHASES
    effect = Effect.LETHAL
    expected_failure = FailureKind.DP_BATCH_MISMATCH
    spoils_data = True
    can_capture = True
    skips_call = True

    kind: Literal["skip"]

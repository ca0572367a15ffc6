"""`skip`: a rank leaves out a call that the others make."""

from typing import Literal

from stress.faults.base import Effect, Keys, ServerAccess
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
    server_access = ServerAccess.PLUGIN
    server_action = "skip"

    kind: Literal["skip"]

    @classmethod
    def expectation(cls, keys: Keys) -> Keys:
        """A server whose ranks are out of step may hang, crash or answer wrongly."""
        return {"culprit": {"rank": keys["rank"]}} if "at" in keys else super().expectation(keys)

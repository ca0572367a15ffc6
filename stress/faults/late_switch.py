"""`late_switch`: a rank goes on with the old expert map when the others have the new one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from stress.faults.base import Effect, Keys, Symptom, TrialDraw
from stress.faults.rank_fault import RankFault, Trigger
from stress.fields.problems import FieldError
from stress.fields.units import AnyCase
from stress.kinds import FailureKind, Phase

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class LateSwitch(RankFault):
    """Keeps the old expert map at the first rebalance from `step` on, for one step too long.

    That is the first step in which one of the rank's tokens chooses an expert that has moved.
    """

    phases = (Phase.REBALANCE,)
    effect = Effect.LETHAL
    expected_failure = FailureKind.WRONG_RESULT
    spoils_data = True
    trigger = Trigger.SWITCH

    kind: Literal["late_switch"]
    phase: Annotated[Phase, AnyCase] = Phase.REBALANCE

    def earliest_step(self, scenario: Scenario) -> int:
        rebalance = scenario.workload.rebalance
        assert rebalance is not None
        step = max(self.step, rebalance.starts[0])
        # In the background, a move that began before that step may end in it.
        is_blocking = rebalance.mode == "blocking"
        return step + (rebalance.starts[0] - step) % rebalance.every * is_blocking

    def check_against(self, scenario: Scenario) -> None:
        super().check_against(scenario)
        if scenario.workload.check_every > 1:
            raise FieldError((), "may fall in any step, so it needs workload.check_every: 1")

    def can_cause(self, symptom: Symptom) -> bool:
        return symptom.is_wrong_payload

    @classmethod
    def draw_target(cls, draw: TrialDraw, when: Keys) -> Keys:
        """The first rebalance, which moves the most, and a rank that has tokens then."""
        rebalance = draw.scenario.workload.rebalance
        if rebalance is None:
            raise FieldError(("faults",), "there is no map to switch without workload.rebalance")
        step = rebalance.starts[0]
        ranks = [rank for rank, tokens in enumerate(draw.tokens_in(step)) if tokens]
        if not ranks:
            raise FieldError(("faults",), "no rank has a token to route")
        return {"step": step, "rank": draw.random.choice(ranks)}

    @classmethod
    def expectation(cls, keys: Keys) -> Keys:
        """In the background, the step of the switch depends on how fast the weights move."""
        return {key: value for key, value in super().expectation(keys).items() if key != "step"}

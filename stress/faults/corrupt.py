"""`corrupt`: one bit of one row is flipped."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import model_validator

from stress.faults.base import Effect, Keys, ServerAccess, Symptom, TrialDraw
from stress.faults.rank_fault import RankFault, Trigger
from stress.fields.problems import FieldError, require_below
from stress.fields.steps import NEIGHBOUR_PHASES
from stress.fields.units import AnyCase, Index, Seconds
from stress.kinds import FailureKind, Phase

if TYPE_CHECKING:
    import torch

    from stress.scenario.schema import Scenario

# The elements of a row's stamp that spell its sender, four bits each.
_SENDER_ELEMENTS = slice(5, 8)


class Corrupt(RankFault):
    """Flips a sign bit in the send buffer or, with `side: received`, any `bit` of what arrived.

    On a server it flips every sign that the rank sends in its phase, for `duration` or else until
    the run ends, since only canaries are checked there.
    """

    phases = (Phase.DISPATCH, Phase.COMBINE, *NEIGHBOUR_PHASES)
    effect = Effect.LETHAL
    expected_failure = FailureKind.WRONG_RESULT
    spoils_data = True
    flips_a_checked_bit = True
    trigger = Trigger.ROWS
    can_capture = True
    server_access = ServerAccess.PLUGIN
    server_action = "corrupt"
    synthetic_keys = ("side", "bit", "from_rank")

    kind: Literal["corrupt"]
    side: Annotated[Literal["sent", "received"], AnyCase] = "sent"
    bit: Index | None = None
    from_rank: Index | None = None
    duration: Seconds | None = None

    @property
    def tampered_side(self) -> str:
        return self.side

    def tamper(
        self, rows: torch.Tensor, counts: torch.Tensor | None, scales: torch.Tensor | None
    ) -> torch.Tensor:
        """`rows` is [N, H] or [L, N, H]. It never waits for the GPU, so a graph can hold it."""
        import torch

        data = (rows if rows.dim() == 3 else rows[None]).view(torch.uint8)
        scores = torch.ones(data.shape[:2], dtype=torch.int32, device=rows.device)
        if self.side == "received" and self.phase is Phase.DISPATCH:
            # A row that the rank sent itself has crossed no link, so only one rank is suspect.
            wanted = self.rank if self.from_rank is None else self.from_rank
            scores = (_senders(data, rows.element_size()) == wanted).int() + (
                self.from_rank is None
            )
        if counts is not None:
            scores = scores * (torch.arange(data.shape[1], device=rows.device) < counts[:, None])
        best, index = scores.flatten().max(dim=0, keepdim=True)
        found = best > 0
        # The last bit of a row is the sign of its last element.
        byte, bit = divmod(8 * data.shape[2] - 1 if self.bit is None else self.bit, 8)
        if byte >= data.shape[2]:
            assert scales is not None
            block, byte = divmod(byte - data.shape[2], 4)
            words = (scales if scales.dim() == 3 else scales[None])[:, :, block]
            data = words.as_strided((*words.shape, 1), (*words.stride(), 1)).view(torch.uint8)
        chosen = torch.arange(scores.numel(), device=rows.device) == index
        data[:, :, byte] ^= (chosen & found).view(scores.shape).to(torch.uint8) << bit
        return found

    def check_against(self, scenario: Scenario) -> None:
        own_index = next(index for index, fault in enumerate(scenario.faults) if fault is self)
        if self in scenario.faults[:own_index]:
            raise FieldError((), "is there twice, and would flip the bit back")
        super().check_against(scenario)
        if self.duration is not None:
            raise FieldError(("duration",), "is for a server. Here one bit is flipped once")
        if self.from_rank is not None:
            require_below(("from_rank",), self.from_rank, scenario.topology.ranks, "rank")
        row_bits = 8 * scenario.row_bytes[self.phase is Phase.COMBINE]
        if self.bit is not None and self.bit >= row_bits:
            raise FieldError(("bit",), f"a row has bits 0 to {row_bits - 1}")
        if self.step % scenario.workload.check_every and self.phase not in NEIGHBOUR_PHASES:
            raise FieldError(("step",), "workload.check_every leaves this step unchecked")

    def can_cause(self, symptom: Symptom) -> bool:
        # A wrong token count in a server's vote can end in anything.
        if self.phase is Phase.SYNC:
            return True
        # Rows are made anew in every step, so a bit flipped in one cannot show in a later step.
        # On a server, in side traffic or in a rebalance, the damage may show later.
        lasts_one_step = self.at is None and self.phase not in NEIGHBOUR_PHASES
        is_over = lasts_one_step and (symptom.step or 0) > self.step
        return symptom.is_wrong_payload and not is_over

    @classmethod
    def draw_on_server(cls, draw: TrialDraw) -> Keys:
        return super().draw_on_server(draw) | {"phase": Phase.COMBINE.value}

    @classmethod
    def draw_target(cls, draw: TrialDraw, when: Keys) -> Keys:
        """It needs a step that is checked, and a rank that has a token in that step."""
        step = when.get("step", 0)
        step -= step % draw.scenario.workload.check_every
        ranks = [rank for rank, tokens in enumerate(draw.tokens_in(step)) if tokens]
        if not ranks:
            raise FieldError(("faults",), "no rank has a row to corrupt")
        # Only a rank's own tokens are sure to be there.
        side = "received" if when["phase"] == Phase.COMBINE else "sent"
        return {"step": step, "side": side, "rank": draw.random.choice(ranks)}

    @classmethod
    def expectation(cls, keys: Keys) -> Keys:
        expect = super().expectation(keys)
        if keys.get("side") == "received":
            # A row that changed on its way in has more than one suspect.
            del expect["culprit"]
        return expect

    @model_validator(mode="after")
    def _fits_its_side(self) -> Corrupt:
        for field in ("bit", "from_rank"):
            if self.side == "sent" and getattr(self, field) is not None:
                raise FieldError((field,), f"{field} needs side: received")
        if self.phase in NEIGHBOUR_PHASES and self.side != "sent":
            raise FieldError(("side",), f"in {self.phase} only what is sent can be corrupted")
        if self.phase is Phase.COMBINE and self.from_rank is not None:
            raise FieldError(("from_rank",), "a combined row has many senders: leave from_rank out")
        return self


def _senders(data: torch.Tensor, element_bytes: int) -> torch.Tensor:
    import torch

    if element_bytes == 1:
        elements = data[:, :, _SENDER_ELEMENTS].int()
        nibbles = elements >> 7 << 3 | elements & 7
    else:
        elements = data.view(torch.int16)[:, :, _SENDER_ELEMENTS].int()
        nibbles = elements >> 12 & 8 | elements >> 4 & 7
    return nibbles[:, :, 0] | nibbles[:, :, 1] << 4 | nibbles[:, :, 2] << 8

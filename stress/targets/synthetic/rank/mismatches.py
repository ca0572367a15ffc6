"""Says what is wrong with a row that failed a check: whose it is, and how it came to differ."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stress.kinds import MISCOUNTED, FailureKind, Phase
from stress.markers import position as at
from stress.targets.synthetic.rank.recipe import (
    BF16_SIGN,
    FP8_SIGN,
    SCALE_BLOCK,
    Elements,
    Recipe,
    Round,
    bf16_bits,
    bf16_values,
    sorted_topk,
    split_id,
)

_PREFIX = 64
# How many earlier round ids a wrong addend is held against: for its own token, and for the others.
_OWN_STALE_ROUNDS, _OTHER_STALE_ROUNDS = 256, 8
# With more tokens than this in a round, only this rank's own are searched.
_MAX_TOKENS_SEARCHED = 2**15
_NO_ROW = {"buffer": "received", "row": None}


class Check(IntEnum):
    RECEIVED = 0
    LOST = 1
    SENT = 2
    EXPERT_OUTPUT = 3
    COMBINED = 4
    COUNT = 5


# The checks of the rows that arrive. Once one has failed, the rank stops checking counts.
ON_ARRIVAL = 1 << Check.RECEIVED | 1 << Check.LOST


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """A row as it was when it failed a check."""

    check: Check
    round: Round
    # The row's index, which in layout "expert" is within that expert's rows.
    # For `LOST` it is the id of the missing token.
    row: int
    # The local expert, in layout "expert".
    expert: int | None = None
    elements: Elements | None = None
    scales: NDArray[np.float32] | None = None
    topk_idx: NDArray[Any] | None = None
    topk_weights: NDArray[np.float32] | None = None
    masked: tuple[int, ...] = ()


@dataclass(frozen=True)
class WrongCount:
    """Dispatch reported one number of rows, and delivered another."""

    check: ClassVar[Check] = Check.COUNT
    round: Round
    # The local expert. None if the count is of all rows.
    expert: int | None
    reported: int
    delivered: int


class MismatchExplainer:
    def __init__(
        self, recipe: Recipe, rank: int, by_expert: bool, casts: bool, sorts_topk: bool
    ) -> None:
        self._sorts_topk = sorts_topk
        self._recipe = recipe
        self._rank = rank
        self._by_expert = by_expert
        self._casts = casts

    def describe(self, exhibit: Exhibit | WrongCount) -> dict[str, Any]:
        """The fields of a row of the `failures` table."""
        found = self._count(exhibit) if isinstance(exhibit, WrongCount) else self._row(exhibit)
        place = at.place_of(exhibit.round.position | at.Point.DISPATCH_ENTER)
        on_return = exhibit.check in (Check.EXPERT_OUTPUT, Check.COMBINED)
        if "sender" in found:
            found.setdefault("senders", [found["sender"]])
        return {
            "kind": FailureKind.WRONG_RESULT,
            "step": place.step,
            "layer": place.layer,
            "phase": Phase.COMBINE if on_return and place.step is not None else place.phase,
            **found,
        }

    def _row(self, exhibit: Exhibit) -> dict[str, Any]:
        if exhibit.check is Check.LOST:
            return {**_NO_ROW, **self._lost(exhibit)}
        explain = {
            Check.RECEIVED: self._received,
            Check.SENT: self._sent,
            Check.EXPERT_OUTPUT: self._expert_output,
            Check.COMBINED: self._combined,
        }[exhibit.check]
        return {"buffer": exhibit.check.name.lower(), "row": exhibit.row, **explain(exhibit)}

    def _received(self, exhibit: Exhibit) -> dict[str, Any]:
        recipe, elements = self._recipe, exhibit.elements
        assert elements is not None
        where = f"received row {exhibit.row}{self._of_expert(exhibit)}"
        (claimed_round,), (token_id,) = recipe.read_stamps(elements[None])
        round_id = int(claimed_round)
        if not np.array_equal(elements, recipe.rows(round_id, np.array([token_id]))[0]):
            round_id, token_id = exhibit.round.id, self._nearest(exhibit.round.id, elements)
        if token_id is None:
            return {"mismatch": "garbled", "message": f"{where} is like no row of this round"}
        sender, token = split_id(token_id)
        found = {"sender": sender, "token": token}
        where += f", token {token} of rank {sender},"
        if round_id != exhibit.round.id:
            age = (exhibit.round.id - round_id + 2**31) % 2**32 - 2**31
            how, when = ("stale", "an earlier") if age > 0 else ("misrouted", "a later")
            return {**found, "mismatch": how, "message": f"{where} belongs to {when} round"}
        if sender < len(recipe.tokens) and token >= recipe.tokens[sender]:
            message = f"{where} is beyond that rank's batch of {recipe.tokens[sender]}"
            return {**found, "mismatch": "unplanned", "message": message}
        ids = np.array([token_id], np.uint32)
        keys = recipe.keys(round_id, ids)
        scales = recipe.scales(keys)[0] if recipe.fp8 else None
        altered = _difference(
            where, elements, recipe.rows(round_id, ids)[0], exhibit.scales, scales
        )
        return {**found, **(altered or self._wrong_routing(exhibit, keys, where))}

    def _nearest(self, round_id: int, elements: Elements) -> int | None:
        """The token of this round that most of the row's start agrees with."""
        ids = self._recipe.all_ids()
        agreeing = (self._recipe.rows(round_id, ids, _PREFIX) == elements[:_PREFIX]).mean(axis=1)
        return int(ids[agreeing.argmax()]) if len(ids) and agreeing.max() > 0.6 else None

    def _wrong_routing(self, exhibit: Exhibit, keys: NDArray[Any], where: str) -> dict[str, Any]:
        recipe = self._recipe
        local = recipe.experts(keys, exhibit.round)[0] - self._rank * recipe.experts_per_rank
        if (switched := self._switch_that_it_missed(exhibit, keys)) is not None:
            message = f"{where} was routed by the expert map that held until step {switched}"
            return {"mismatch": "stale_map", "message": message}
        local[(local < 0) | (local >= recipe.experts_per_rank)] = -1
        if (local < 0).all() or (exhibit.expert is not None and exhibit.expert not in local):
            return {"mismatch": "misrouted", "message": f"{where} was not routed here"}
        if exhibit.topk_idx is not None and exhibit.topk_weights is not None:
            weights = recipe.weights(keys)[0]
            if self._sorts_topk:
                local, weights = sorted_topk(local, weights)
            for name, seen, due in (
                ("topk_idx", exhibit.topk_idx, local),
                ("topk_weights", exhibit.topk_weights[local >= 0], weights[local >= 0]),
            ):
                if not np.array_equal(seen, due):
                    message = f"{where} has {name} {seen.tolist()}, not {due.tolist()}"
                    return {"mismatch": "altered", "message": message}
        return {"mismatch": "doubled", "message": f"{where} arrived twice"}

    def _switch_that_it_missed(self, exhibit: Exhibit, keys: NDArray[Any]) -> int | None:
        """The step of the last switch, if the row is in slots that had its experts until then."""
        recipe = self._recipe
        if recipe.last_switch is None:
            return None
        old, step = recipe.last_switch
        first = self._rank * recipe.experts_per_rank
        held = dict(enumerate(old[first : first + recipe.experts_per_rank].tolist()))
        slots = recipe.experts(keys, exhibit.round)[0]
        chosen, due = recipe.expert_map[slots].tolist(), (slots - first).tolist()
        if exhibit.topk_idx is None:
            fits = exhibit.expert not in due and held.get(exhibit.expert or 0) in chosen
            return step if fits else None
        seen = exhibit.topk_idx.tolist()
        due = [slot if slot in held else -1 for slot in due]
        if self._sorts_topk:
            # Back in the token's own order, if these are the slots of its experts.
            slot_of = {held.get(slot): slot for slot in seen if slot != -1}
            if not slot_of.keys() <= set(chosen) or sorted(seen) == sorted(due):
                return None
            seen = [slot_of.get(expert, -1) for expert in chosen]
        # An expert that it did not come here for must have been on another rank too.
        elsewhere = {*old[:first].tolist(), *old[first + len(held) :].tolist()}
        fits = all(
            expert in elsewhere if slot == -1 else held.get(slot) == expert
            for slot, expert in zip(seen, chosen, strict=True)
        )
        return step if seen != due and fits else None

    def _lost(self, exhibit: Exhibit) -> dict[str, Any]:
        sender, token = split_id(exhibit.row)
        message = f"token {token} of rank {sender} never arrived{self._of_expert(exhibit)}"
        return {"mismatch": "lost", "sender": sender, "token": token, "message": message}

    def _count(self, count: WrongCount) -> dict[str, Any]:
        said = f"dispatch reported a count of {count.reported}{self._of_expert(count)}"
        message = f"{said}, and delivered {count.delivered}"
        return {**_NO_ROW, "mismatch": MISCOUNTED, "message": message}

    def _sent(self, exhibit: Exhibit) -> dict[str, Any]:
        recipe, elements = self._recipe, exhibit.elements
        assert elements is not None
        ids = recipe.ids_of(self._rank)[exhibit.row : exhibit.row + 1]
        rows = recipe.rows(exhibit.round.id, ids)
        scales = recipe.scales(recipe.keys(exhibit.round.id, ids)) if recipe.fp8 else None
        if scales is not None and self._casts:
            rows, scales = recipe.uncast(rows, scales), None
        where = f"token {exhibit.row} in this rank's own send buffer"
        due_scales = None if scales is None else scales[0]
        altered = _difference(where, elements, rows[0], exhibit.scales, due_scales)
        other = {"mismatch": "altered", "message": f"{where} has other experts or weights"}
        return {"sender": self._rank, "token": exhibit.row, **(altered or other)}

    def _expert_output(self, exhibit: Exhibit) -> dict[str, Any]:
        where = f"row {exhibit.row}{self._of_expert(exhibit)} of this rank's own expert output"
        message = f"{where} changed after it was computed"
        return {"mismatch": "altered", "sender": self._rank, "message": message}

    def _combined(self, exhibit: Exhibit) -> dict[str, Any]:
        assert exhibit.elements is not None
        addends = self._addends(exhibit)
        signs = self._signs(exhibit.round.id, exhibit.row)
        due = signs * sum(weight * value for _, weight, value in addends)
        where = f"combined token {exhibit.row}"
        found = _difference(where, exhibit.elements, bf16_bits(due)) or {}
        how, senders = self._explain(exhibit, addends, signs, due)
        if how != "altered":
            found["message"] = f"{where} has a {how} contribution"
        elif not senders and found.get("bit") is None:
            senders = sorted({rank for rank, _, _ in addends})
        if senders:
            found["message"] += f", from rank {' or '.join(map(str, senders))}"
        else:
            found["message"] += ", which no change to one bit of an addend explains"
        one = {"sender": senders[0]} if len(senders) == 1 else {}
        return {**found, **one, "mismatch": how, "senders": senders, "token": exhibit.row}

    def _addends(self, exhibit: Exhibit) -> list[tuple[int, int, int]]:
        """The rank, the weight that combine applies, and the magnitude that travels."""
        recipe = self._recipe
        keys = recipe.keys(exhibit.round.id, recipe.ids_of(self._rank)[exhibit.row, None])
        experts, weights = recipe.experts(keys, exhibit.round)[0], recipe.weights(keys)[0]
        owners, gains = experts // recipe.experts_per_rank, recipe.gains[experts]
        if self._by_expert:
            addends = list(zip(owners.tolist(), weights.tolist(), gains.tolist(), strict=True))
        else:
            sums = np.bincount(owners, weights * gains)
            addends = [(int(rank), 1, int(sums[rank])) for rank in np.unique(owners)]
        return [addend for addend in addends if addend[0] not in exhibit.masked]

    def _signs(self, round_id: int, token: int) -> NDArray[np.float32]:
        rows = self._recipe.rows(round_id % 2**32, self._recipe.ids_of(self._rank)[token, None])
        return bf16_values(self._recipe.outputs(rows, np.ones(1))[0])

    def _explain(
        self,
        exhibit: Exhibit,
        addends: list[tuple[int, int, int]],
        signs: NDArray[np.float32],
        due: NDArray[Any],
    ) -> tuple[str, list[int]]:
        """How the sum went wrong, and the ranks whose addend alone would account for it."""
        assert exhibit.elements is not None
        seen = bf16_values(exhibit.elements)
        for how, factor in (("lost", -1), ("doubled", 1)):
            ranks = {r for r, w, v in addends if np.array_equal(seen, due + factor * w * v * signs)}
            if ranks:
                return how, sorted(ranks)
        wrong = np.flatnonzero(seen != due)
        if len(wrong) == 1:
            element = int(wrong[0])
            bits, sign, total = int(exhibit.elements[element]), signs[element], due[element]
            flips = {r for r, w, v in addends if bits in _after_one_flip(total, w, sign * v)}
            return "altered", sorted(flips)
        with np.errstate(invalid="ignore", over="ignore"):
            # What each addend, or each rank's together, would have to be to give this sum.
            shares = [(r, w * v) for r, w, v in addends]
            shares += [(r, sum(w * v for o, w, v in addends if o == r)) for r, _, _ in addends]
            rests = {(r, share): seen - due + share * signs for r, share in set(shares)}
        # Every expert output has one magnitude, and its token's signs.
        outputs = {
            key: rest
            for key, rest in rests.items()
            if rest[0] and (abs(rest) == abs(rest[0])).all()
        }
        if outputs and len(wrong) > len(seen) // 4:
            how = self._origin(exhibit, next(iter(outputs.values())) < 0, signs < 0)
            return how, sorted({rank for rank, _ in outputs})
        how = self._origin(exhibit, exhibit.elements >= BF16_SIGN, signs < 0)
        return how, [] if how == "altered" else sorted({rank for rank, _, _ in addends})

    def _origin(self, exhibit: Exhibit, negative: NDArray[np.bool_], due: NDArray[np.bool_]) -> str:
        """Find the row with these signs: an earlier round's is stale, this round's misrouted."""
        if np.array_equal(negative, due) or np.array_equal(negative, ~due):
            return "altered"
        recipe, now = self._recipe, exhibit.round.id
        own = recipe.ids_of(self._rank)
        others = recipe.all_ids() if recipe.tokens.sum() <= _MAX_TOKENS_SEARCHED else own
        places = [
            *((age, own[exhibit.row, None]) for age in range(1, _OWN_STALE_ROUNDS + 1)),
            *((age, others) for age in range(_OTHER_STALE_ROUNDS + 1)),
        ]
        sign_bit = FP8_SIGN if recipe.fp8 else BF16_SIGN
        for age, ids in ((age, ids) for age, ids in places if age <= now):
            starts = recipe.rows(now - age, ids, _PREFIX) >= sign_bit
            alike = ids[(starts == negative[:_PREFIX]).all(axis=1)]
            if ((recipe.rows(now - age, alike) >= sign_bit) == negative).all(axis=1).any():
                return "stale" if age else "misrouted"
        return "altered"

    def _of_expert(self, exhibit: Exhibit | WrongCount) -> str:
        first = self._rank * self._recipe.experts_per_rank
        return "" if exhibit.expert is None else f" for expert {first + exhibit.expert}"


def _after_one_flip(total: float, weight: int, addend: float) -> NDArray[np.uint16]:
    """What the sum could become if one bit of this addend flipped on its way."""
    flipped = bf16_values(bf16_bits(np.array([addend])) ^ (1 << np.arange(16)))
    with np.errstate(invalid="ignore", over="ignore"):
        return bf16_bits(np.float32(total - weight * addend) + weight * flipped)


def _difference(
    where: str,
    seen: Elements,
    due: Elements,
    seen_scales: NDArray[np.float32] | None = None,
    due_scales: NDArray[np.float32] | None = None,
) -> dict[str, Any] | None:
    """Bits count from the row's first byte, lowest bit first, and on through its scales."""
    changes = (seen ^ due).view(np.uint8)
    if seen_scales is not None and due_scales is not None:
        changes = np.append(changes, seen_scales.view(np.uint8) ^ due_scales.view(np.uint8))
    bits = np.flatnonzero(np.unpackbits(changes, bitorder="little"))
    if not len(bits):
        return None
    wrong = np.flatnonzero(seen != due)
    element = int(wrong[0]) if len(wrong) else None
    if element is None:
        scale_bytes = (len(changes) - seen.nbytes) * SCALE_BLOCK // len(seen)
        detail = f"in scale {(int(bits[0]) // 8 - seen.nbytes) // scale_bytes}"
    else:
        detail = f"at element {element} ({seen[element]:#x}, not {due[element]:#x})"
    bit = int(bits[0]) if len(bits) == 1 else None
    count = f"{len(bits)} bits, first" if bit is None else f"bit {bit},"
    message = f"{where} differs in {count} {detail}"
    return {"mismatch": "altered", "element": element, "bit": bit, "message": message}

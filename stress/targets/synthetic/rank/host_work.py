"""Payload, experts and checks in NumPy, for back ends that run on CPUs."""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stress.backends.protocol import Batch, Exchange, Received
from stress.markers import position as at
from stress.markers.board import Board, Slot
from stress.markers.pace import Starvation
from stress.markers.position import Point, Stage
from stress.markers.ring import RingWriter
from stress.targets.synthetic.rank.mismatches import ON_ARRIVAL, Check, Exhibit, WrongCount
from stress.targets.synthetic.rank.recipe import (
    TOKEN_BITS,
    Elements,
    Recipe,
    Round,
    bf16_values,
    sorted_topk,
)
from stress.targets.synthetic.rank.work import Work

_MEMCMP = ctypes.CDLL(None).memcmp
_MEMCMP.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@dataclass
class _Made:
    """What this rank made in a round, apart from the copies that the library was given."""

    round: Round
    rows: Elements
    experts: NDArray[np.int32]
    weights: NDArray[np.int32]
    sent: list[NDArray[Any]]
    checksums: NDArray[np.uint64] | None = None


@dataclass(frozen=True)
class _Arrived:
    """The valid rows of a `Received`, one after another."""

    # Each row's index among all L * N.
    index: NDArray[np.intp]
    per_expert: int
    rows: Elements
    scales: NDArray[np.float32] | None
    topk_idx: NDArray[Any]
    topk_weights: NDArray[np.float32]


class HostWork(Work):
    def __init__(
        self,
        recipe: Recipe,
        exchange: Exchange,
        board: Board,
        report: Callable[[dict[str, Any]], None],
        ring: RingWriter,
    ) -> None:
        super().__init__(recipe, exchange, board, report)
        self._ring = ring
        self._starvation = Starvation()
        self._step = self._marked = 0
        self._rows_received = -1
        self._made: dict[int, _Made] = {}
        self._own_ids, self._all_ids = recipe.ids_of(self._rank), recipe.all_ids()
        self._first_expert = self._rank * recipe.experts_per_rank

    def reshape(self, exchange: Exchange, tokens: Sequence[int]) -> None:
        super().reshape(exchange, tokens)
        self._own_ids, self._all_ids = self._recipe.ids_of(self._rank), self._recipe.all_ids()

    def mark_now(self, layer: int, point: Point, value: int = -1) -> None:
        position = self._step | layer << at.LAYER_SHIFT | point
        value = self._starvation.value() if value < 0 else value
        self._ring.write(position, time.monotonic_ns(), value)

    def mark_stage(self, position: int, value: int = -1) -> None:
        self._ring.write(position, time.monotonic_ns(), value)
        if position & at.POINT_MASK == Point.STAGE_ENTER:
            self._step = self._board.slots[Slot.PROGRESS] = position

    def mark(self, layer: int, point: Point) -> None:
        self._marked = position = self._step | layer << at.LAYER_SHIFT | point
        value = self._rows_received if self._rows_received >= 0 else self._starvation.value()
        self._ring.write(position, time.monotonic_ns(), value)
        self._rows_received = -1

    def end_step(self) -> None:
        self._step += 1 << at.STEP_SHIFT
        self._board.slots[Slot.PROGRESS] = self._step
        self._masked()

    def prepare(self, layer: int, microbatch: int) -> Batch:
        recipe = self._recipe
        now = recipe.round_at(self._step | layer << at.LAYER_SHIFT, microbatch)
        keys = recipe.keys(now.id, self._own_ids)
        rows = recipe.rows(now.id, self._own_ids, keys=keys)
        experts, weights = recipe.experts(keys, now), recipe.weights(keys)
        payload = [rows, recipe.scales(keys)] if recipe.fp8 else [rows]
        if self._casts:
            payload = [recipe.uncast(*payload)]
        sent = [*payload, experts.astype(np.int64), weights.astype(np.float32)]
        self._made[microbatch] = _Made(now, rows, experts, weights, sent)
        x, *scales, topk_idx, topk_weights = (_tensor(array.copy()) for array in sent)
        return Batch(x, scales[0] if scales else None, topk_idx, topk_weights)

    def experts(
        self, layer: int, microbatch: int, received: Received, checked: bool
    ) -> torch.Tensor:
        self._require_layout(received)
        recipe, made, arrived = self._recipe, self._made[microbatch], self._valid_rows(received)
        if checked:
            self._check_arrived(made.round, arrived)
            self._check_counts(made.round, arrived, received)
            self._rows_received = len(arrived.rows)
        local = (arrived.topk_idx >= 0) & (arrived.topk_idx < recipe.experts_per_rank)
        gains = recipe.gains[np.where(local, arrived.topk_idx, 0) + self._first_expert]
        magnitudes = np.einsum("ij,ij->i", np.where(local, arrived.topk_weights, 0), gains)
        outputs = recipe.outputs(arrived.rows, magnitudes)
        if len(outputs) != received.x.shape[:-1].numel():
            padded = np.zeros((received.x.shape[:-1].numel(), recipe.hidden), np.uint16)
            padded[arrived.index] = outputs
            outputs = padded
        made.checksums = _checksums(outputs) if checked else None
        return _tensor(outputs).view(received.x.shape)

    def verify(
        self,
        layer: int,
        microbatch: int,
        batch: Batch,
        received: Received,
        rows: torch.Tensor,
        combined: torch.Tensor,
    ) -> None:
        self._require_combined(combined, batch)
        made = self._made[microbatch]
        self._recheck_sent(made, batch)
        self._check_combined(made, _array(combined))
        if made.checksums is None:
            return
        changed = _checksums(_array(rows).reshape(-1, self._recipe.hidden)) != made.checksums
        if changed.any():
            expert, row = self._locate(int(changed.argmax()), rows.shape[-2])
            self._tell(Exhibit(check=Check.EXPERT_OUTPUT, round=made.round, row=row, expert=expert))
        if self._step >= at.pack(Stage.STEPS):
            self._board.slots[Slot.CHECKED_BATCHES] += 1

    def _valid_rows(self, received: Received) -> _Arrived:
        per_expert, total = received.x.shape[-2], received.x.shape[:-1].numel()
        index = np.arange(total)
        if received.counts is not None:
            index = np.flatnonzero(np.arange(per_expert) < received.counts.numpy()[:, None])

        def valid(tensor: torch.Tensor | None) -> NDArray[Any]:
            assert tensor is not None
            flat = _array(tensor).reshape(total, tensor.shape[-1])
            return flat if len(index) == total else flat[index]

        scales = valid(received.scales) if self._recipe.fp8 else None
        if self._by_expert:
            routing = (index // max(1, per_expert))[:, None], np.ones((len(index), 1), np.float32)
        else:
            routing = valid(received.topk_idx), valid(received.topk_weights)
        return _Arrived(index, per_expert, valid(received.x), scales, *routing)

    def _check_arrived(self, now: Round, arrived: _Arrived) -> None:
        recipe = self._recipe
        _, ids = recipe.read_stamps(arrived.rows)
        keys = recipe.keys(now.id, ids)
        wrong = _differing_rows(arrived.rows, recipe.rows(now.id, ids, keys=keys))
        if arrived.scales is not None:
            wrong |= _differing_rows(arrived.scales, recipe.scales(keys))
        claims = ids.astype(np.int64) << 16
        if self._by_expert:
            claims += arrived.topk_idx[:, 0]
        else:
            local, weights = self._local(recipe.experts(keys, now)), recipe.weights(keys)
            if self._exchange.sorts_topk:
                local, weights = sorted_topk(local, weights)
            reweighted = (arrived.topk_weights != weights) & (local >= 0)
            wrong |= _any_in_row((arrived.topk_idx != local) | reweighted)
        due = self._due(now)
        order = claims.argsort(kind="stable")
        lost = due[:0]
        if not np.array_equal(claims[order], due):
            wrong |= ~np.isin(claims, due)
            wrong[order[1:][np.diff(claims[order]) == 0]] = True
            lost = np.setdiff1d(due, claims)
            lost = lost[~np.isin(lost >> 16 + TOKEN_BITS, self._masked())]
        if wrong.any():
            self._tell(self._exhibit(now, arrived, int(wrong.argmax())))
        elif len(lost):
            token_id, expert = divmod(int(lost[0]), 1 << 16)
            named = expert if self._by_expert else None
            self._tell(Exhibit(check=Check.LOST, round=now, row=token_id, expert=named))
        if now.position >= at.pack(Stage.STEPS):
            senders = ids[~wrong] >> TOKEN_BITS
            self._board.peers["rows"] += np.bincount(senders, minlength=len(recipe.tokens))

    def _check_counts(self, now: Round, arrived: _Arrived, received: Received) -> None:
        def compare(reported: NDArray[Any], delivered: NDArray[Any], of_experts: bool) -> None:
            if (wrong := reported != delivered).any():
                first = int(wrong.argmax())
                expert = first if of_experts else None
                self._tell(WrongCount(now, expert, int(reported[first]), int(delivered[first])))

        if self._board.slots[Slot.REPORTED_MISMATCHES] & ON_ARRIVAL:
            return
        if received.counts is not None:
            counts = received.counts.numpy()
            compare(counts, counts.clip(0, arrived.per_expert), self._by_expert)
        if received.expert_totals is not None:
            reported = np.diff(received.expert_totals.numpy(), prepend=0)
            chosen = arrived.topk_idx[arrived.topk_idx >= 0]
            compare(reported, np.bincount(chosen, minlength=len(reported)), True)

    def _local(self, experts: NDArray[np.int32]) -> NDArray[np.int32]:
        local = experts - self._first_expert
        return np.where((local >= 0) & (local < self._recipe.experts_per_rank), local, -1)

    def _due(self, now: Round) -> NDArray[np.int64]:
        """Each row that must arrive, sorted: a token's id, above its expert in layout "expert"."""
        recipe = self._recipe
        local = recipe.experts(recipe.keys(now.id, self._all_ids), now) - self._first_expert
        is_here = local.view(np.uint32) < recipe.experts_per_rank
        claims = self._all_ids.astype(np.int64) << 16
        if self._by_expert:
            return np.sort((claims[:, None] + local)[is_here])
        due: NDArray[np.int64] = claims[_any_in_row(is_here)]
        return due

    def _exhibit(self, now: Round, arrived: _Arrived, at_row: int) -> Exhibit:
        expert, row = self._locate(int(arrived.index[at_row]), arrived.per_expert)
        return Exhibit(
            check=Check.RECEIVED,
            round=now,
            row=row,
            expert=expert,
            elements=arrived.rows[at_row],
            scales=None if arrived.scales is None else arrived.scales[at_row],
            topk_idx=None if self._by_expert else arrived.topk_idx[at_row],
            topk_weights=None if self._by_expert else arrived.topk_weights[at_row],
        )

    def _locate(self, index: int, per_expert: int) -> tuple[int | None, int]:
        return divmod(index, per_expert) if self._by_expert else (None, index)

    def _recheck_sent(self, made: _Made, batch: Batch) -> None:
        tensors = (batch.x, batch.scales, batch.topk_idx, batch.topk_weights)
        now = [_array(tensor) for tensor in tensors if tensor is not None]
        changed = np.any([_differing_rows(*pair) for pair in zip(now, made.sent, strict=True)], 0)
        if changed.any():
            row = int(changed.argmax())
            scales = None if batch.scales is None else now[1][row]
            self._tell(
                Exhibit(
                    check=Check.SENT, round=made.round, row=row, elements=now[0][row], scales=scales
                )
            )

    def _check_combined(self, made: _Made, combined: Elements) -> None:
        recipe, masked = self._recipe, self._masked()
        products = made.weights * recipe.gains[made.experts]
        if masked:
            products[np.isin(made.experts // recipe.experts_per_rank, masked)] = 0
        due = recipe.outputs(made.rows, products.sum(axis=1))
        # By value, since a token whose experts are all masked sums to a zero of either sign.
        for row in np.flatnonzero(_differing_rows(combined, due)).tolist():
            if (bf16_values(combined[row]) != bf16_values(due[row])).any():
                self._tell(
                    Exhibit(
                        check=Check.COMBINED,
                        round=made.round,
                        row=row,
                        elements=combined[row],
                        masked=masked,
                    )
                )
                return

    def _masked(self) -> tuple[int, ...]:
        """The agent hears of every mask before a check heeds it, even of one that is withdrawn."""
        mask = self._exchange.masked()
        if mask is None:
            return ()
        flags = self._board.peers["masked"]
        self._require_shape("mask", mask, len(flags))
        peers = np.flatnonzero(mask.numpy())
        flags[peers[flags[peers] == 0]] = max(1, self._marked)
        return tuple(peers.tolist())


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(array)
    return tensor.view(torch.float8_e4m3fn) if array.dtype == np.uint8 else tensor


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16)
    return (tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor).numpy()


def _words(rows: NDArray[Any]) -> NDArray[Any]:
    """The same bytes in the widest unsigned words, which compare several times faster."""
    return rows.view(np.uint64 if rows.shape[1] * rows.itemsize % 8 == 0 else np.uint32)


def _are_same_bytes(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """One pass that writes nothing. False also if it cannot tell."""
    comparable = one.nbytes == other.nbytes and one.flags.c_contiguous and other.flags.c_contiguous
    return comparable and _MEMCMP(one.ctypes.data, other.ctypes.data, one.nbytes) == 0


def _differing_rows(seen: NDArray[Any], due: NDArray[Any]) -> NDArray[np.bool_]:
    if _are_same_bytes(seen, due):
        return np.zeros(len(seen), np.bool_)
    differing: NDArray[np.bool_] = (_words(seen) != _words(due)).any(axis=1)
    return differing


def _any_in_row(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """NumPy's `any` is slow over many short rows."""
    found = np.zeros(len(flags), np.bool_)
    found[np.flatnonzero(flags) // flags.shape[1]] = True
    return found


def _checksums(rows: Elements) -> NDArray[np.uint64]:
    sums: NDArray[np.uint64] = _words(rows).sum(axis=1, dtype=np.uint64)
    return sums

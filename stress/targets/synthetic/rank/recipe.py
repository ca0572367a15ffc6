"""What every row holds, where it goes and what the experts make of it.

A row is a window into a seeded table. Its first 16 elements are a stamp that spells out its round,
rank and token. A hash of those three picks the window, the experts and their weights, so any rank
can work out any row. The kernels repeat this arithmetic.

An expert replaces each element by its sign times the expert's own gain. Gains and weights are
small integers whose products sum to at most 256, which BF16 adds exactly in any order.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stress.markers import position as at
from stress.markers.position import Stage
from stress.scenario.schema import Scenario
from stress.traffic.placement import ExpertMap, first_map, to_physical
from stress.traffic.routing import draw_pool

STAMP_ELEMENTS = 16
WINDOW_BITS = 14
# In elements, so that every window is aligned for the widest load.
WINDOW_STEP = 16
TOKEN_BITS = 20
SCALE_BLOCK = 128
ROUND_FACTOR, MIX_FIRST, MIX_SECOND = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35
BF16_SIGN, BF16_ONE, FP8_SIGN, FP8_ONE, FP8_MAX = 0x8000, 0x3F80, 0x80, 0x38, 0x7E
_FP8_240 = 0x77

Ids = NDArray[np.uint32]
# BF16 as uint16, or FP8 as uint8.
Elements = NDArray[Any]


@dataclass(frozen=True)
class Round:
    """One batch's dispatch and combine."""

    # Stage, step and layer, with no point.
    position: int
    microbatch: int
    # Differs between any two rounds less than 2**32 apart.
    id: int
    # Which of the pool's tables its layer routes by, and how far the choices have moved on.
    table: int
    shift: int


class Recipe:
    def __init__(self, scenario: Scenario) -> None:
        model = scenario.model
        self.hidden, self.num_topk, self.layers = model.hidden, model.num_topk, model.layers
        self.fp8, self.ue8m0 = model.is_fp8, model.has_ue8m0_scales
        self.scale_words = model.scale_bytes // 4
        self.experts_per_rank = scenario.experts_per_rank
        self.tokens = np.array(scenario.tokens, np.int32)
        self.pool = draw_pool(scenario)
        rng = np.random.default_rng([scenario.seed, 2])
        self.seed = int(rng.integers(2**31))
        size = (WINDOW_STEP << WINDOW_BITS) + self.hidden
        self.table = _draw_table(rng, size, self.fp8, self.ue8m0)
        slots = self.experts_per_rank * len(self.tokens)
        self.gains = rng.integers(1, 128 // self.num_topk, slots, np.int32, endpoint=True)
        self._windows = np.lib.stride_tricks.sliding_window_view(self.table, self.hidden)
        self._spellings = _spellings(self.fp8)
        # These count only with `workload.rebalance`. A gain then follows its logical expert.
        self.expert_map = first_map(model)
        # The map that held until the last switch, and the step before which that came.
        self.last_switch: tuple[ExpertMap, int] | None = None
        self._logical_gains = self.gains[: model.num_experts].copy()
        if self.pool.logical is not None:
            self.route_by(self.expert_map, 0)

    def route_by(self, expert_map: ExpertMap, step: int) -> None:
        """Rewrites the pool's tables and the gains, in place, as they are from this step on."""
        logical = self.pool.logical
        assert logical is not None
        if not np.array_equal(expert_map, self.expert_map):
            self.last_switch, self.expert_map = (self.expert_map, step), expert_map
        choices = (logical.tables + logical.shift(step)) % logical.num_experts
        self.pool.tables[:] = to_physical(choices, expert_map)
        self.gains[: len(expert_map)] = self._logical_gains[expert_map]

    def hot_spot_moves(self, step: int) -> bool:
        """Whether this step needs `route_by`, even with no new map."""
        logical = self.pool.logical
        return logical is not None and logical.shift(step) != logical.shift(max(0, step - 1))

    def round_at(self, position: int, microbatch: int) -> Round:
        stage, step, layer, _ = at.unpack(position)
        ordinal = step + (at.WARMUP_STEPS if stage is Stage.STEPS else 0)
        number = ((ordinal * self.layers + layer) * 2 + microbatch) % 2**32
        return Round(position, microbatch, number, self.pool.table_of(layer), self.pool.shift(step))

    def ids_of(self, rank: int) -> Ids:
        """A token's id is its rank above its index."""
        return np.arange(self.tokens[rank], dtype=np.uint32) + np.uint32(rank << TOKEN_BITS)

    def all_ids(self) -> Ids:
        return np.concatenate([self.ids_of(rank) for rank in range(len(self.tokens))])

    def keys(self, round_id: int, ids: Ids) -> Ids:
        return _mix(ids ^ _start(self.seed, round_id))

    def rows(
        self, round_id: int, ids: Ids, width: int | None = None, keys: Ids | None = None
    ) -> Elements:
        """[n, H] as they travel, or their first `width` elements. `keys` are those of `ids`."""
        keys = self.keys(round_id, ids) if keys is None else keys
        rows: Elements = self._windows[(keys & np.uint32(2**WINDOW_BITS - 1)) * WINDOW_STEP, :width]
        identity = (ids.astype(np.uint64) | np.uint64(round_id << 32)).astype("<u8", copy=False)
        pairs = self._spellings.take(identity.view(np.uint8))
        rows[:, :STAMP_ELEMENTS] = pairs.view(rows.dtype).reshape(-1, STAMP_ELEMENTS)
        return rows

    def read_stamps(self, rows: Elements) -> tuple[Ids, Ids]:
        """The round ids and the token ids that these rows claim."""
        stamp = rows[:, :STAMP_ELEMENTS].astype(np.uint32)
        nibbles = stamp >> 7 << 3 | stamp & 7 if self.fp8 else stamp >> 15 << 3 | stamp >> 4 & 7
        halves = nibbles.reshape(-1, 2, 8) << np.arange(0, 32, 4, dtype=np.uint32)
        ids, rounds = halves.sum(axis=2, dtype=np.uint32).T
        return rounds, ids

    def scales(self, keys: Ids) -> NDArray[Any]:
        """[n, S] as they travel. Powers of two, so that a library's own cast to FP8 is exact."""
        blocks = np.arange(self.hidden // SCALE_BLOCK, dtype=np.uint32)
        exponents = (((keys[:, None] >> 28) + 3 * blocks) & 7) + 123
        if self.ue8m0:
            return exponents.astype(np.uint8).view(np.int32)
        return (exponents << 23).astype(np.uint32).view(np.float32)

    def uncast(self, rows: Elements, scales: NDArray[Any]) -> Elements:
        """The BF16 rows that a cast with a scale of amax / 448 turns into these FP8 rows."""
        exponents = scales.view(np.uint8) if self.ue8m0 else scales.view(np.uint32) >> 23
        bias = np.repeat(exponents.astype(np.uint32) - 7, SCALE_BLOCK, axis=1) << 7
        wide = rows.astype(np.uint32)
        return np.asarray(wide >> 7 << 15 | ((wide & 0x7F) << 4) + bias, np.uint16)

    def experts(self, keys: Ids, now: Round) -> NDArray[np.int32]:
        """[n, K] global expert indices."""
        table, shift = self.pool.tables[now.table], now.shift
        chosen = table.take(keys >> WINDOW_BITS & np.uint32(len(table) - 1), axis=0)
        return np.asarray((chosen + shift) % self.pool.num_experts if shift else chosen, np.int32)

    def weights(self, keys: Ids) -> NDArray[np.int32]:
        """[n, K], each 1 or 2."""
        bits = np.arange(self.num_topk, dtype=np.uint32) % 32
        return (keys[:, None] >> bits & 1).astype(np.int32) + 1

    def outputs(self, rows: Elements, magnitudes: NDArray[Any]) -> Elements:
        """BF16 [n, H]: each element's sign times its row's magnitude."""
        signs = (rows & FP8_SIGN).astype(np.uint16) << 8 if self.fp8 else rows & BF16_SIGN
        # In words of four elements, since NumPy is slow to spread a 16-bit value along a row.
        words = signs.view(np.uint64)
        words |= (bf16_bits(magnitudes).astype(np.uint64) * np.uint64(0x0001000100010001))[:, None]
        return signs


def sorted_topk(local: NDArray[Any], weights: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's local experts in ascending order, then its -1s; and its weights to match."""
    order = local.astype(np.uint32).argsort(axis=-1)
    return np.take_along_axis(local, order, -1), np.take_along_axis(weights, order, -1)


def bf16_bits(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Rounded to nearest, ties to even."""
    wide = values.astype(np.float32).view(np.uint32)
    return ((wide + 0x7FFF + (wide >> 16 & 1)) >> 16).astype(np.uint16)


def bf16_values(bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def split_id(token_id: int) -> tuple[int, int]:
    """The rank and the token's index on it."""
    return divmod(int(token_id), 1 << TOKEN_BITS)


def _spellings(fp8: bool) -> NDArray[Any]:
    """For each byte of an identity, its two elements of the stamp as one word."""
    nibbles = np.arange(256, dtype=np.uint16)[:, None] >> np.array([0, 4], np.uint16) & 15
    sign, low = nibbles >> 3, nibbles & 7
    if fp8:
        return (sign << 7 | FP8_ONE | low).astype(np.uint8).view(np.uint16).ravel()
    return (sign << 15 | BF16_ONE | low << 4).astype(np.uint16).view(np.uint32).ravel()


@functools.lru_cache(maxsize=4)
def _start(seed: int, round_id: int) -> Ids:
    return _mix(np.array([(seed + round_id * ROUND_FACTOR) % 2**32], np.uint32))


def _mix(words: Ids) -> Ids:
    words = (words ^ words >> 16) * np.uint32(MIX_FIRST)
    words = (words ^ words >> 13) * np.uint32(MIX_SECOND)
    return np.asarray(words ^ words >> 16, np.uint32)


def _draw_table(rng: np.random.Generator, size: int, fp8: bool, ue8m0: bool) -> Elements:
    """Finite, non-zero values in which every bit varies."""
    signs = rng.integers(0, 2, size, np.uint16)
    if not fp8:
        return np.asarray(signs << 15 | rng.integers(112 << 7, 144 << 7, size), np.uint16)
    magnitudes = rng.integers(0x08, FP8_MAX, size, np.uint16, endpoint=True)
    # Every block of 128 holds a 448, whichever window it is in. For UE8M0 any peak above 224 gives
    # the same scale, but only if the library rounds it up.
    peaks = magnitudes[::WINDOW_STEP]
    peaks[:] = np.maximum(peaks, _FP8_240) if ue8m0 else FP8_MAX
    return np.asarray(signs << 7 | magnitudes, np.uint8)

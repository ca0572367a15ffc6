# mypy: ignore-errors
"""The recipe's arithmetic, for the kernels.

Rows are handled as pairs of elements: int32 for BF16, int16 for FP8. The first eight pairs of a
row are its stamp, one byte of the identity each, and the rest is its body.
"""

import triton
import triton.language as tl

from stress.markers import position as at
from stress.targets.synthetic.rank import recipe
from stress.targets.synthetic.rank.kernel_state import FIRST_STEP

STAMP_PAIRS = tl.constexpr(recipe.STAMP_ELEMENTS // 2)
TOKEN_BITS = tl.constexpr(recipe.TOKEN_BITS)
STEP_SHIFT = tl.constexpr(at.STEP_SHIFT)
TOKEN_MASK = tl.constexpr(2**recipe.TOKEN_BITS - 1)
_WINDOW_MASK = tl.constexpr(2**recipe.WINDOW_BITS - 1)
_STEP_MASK = tl.constexpr(at.STEP_MASK)
_WARMUP_STEPS = tl.constexpr(at.WARMUP_STEPS)
_WINDOW_BITS = tl.constexpr(recipe.WINDOW_BITS)
_WINDOW_PAIRS = tl.constexpr(recipe.WINDOW_STEP // 2)
_ROUND_FACTOR = tl.constexpr(recipe.ROUND_FACTOR)
_MIX_FIRST = tl.constexpr(recipe.MIX_FIRST)
_MIX_SECOND = tl.constexpr(recipe.MIX_SECOND)


@triton.jit
def _word(constant: tl.constexpr):
    return tl.full([], constant, tl.uint32)


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * _word(_MIX_FIRST)
    word = (word ^ (word >> 13)) * _word(_MIX_SECOND)
    return word ^ (word >> 16)


@triton.jit
def this_round(position, plan, layer, microbatch):
    """Its id, the start of its tokens' keys, and how far its routing has moved."""
    seed, layers = tl.load(plan), tl.load(plan + 1)
    every, by, experts = tl.load(plan + 2), tl.load(plan + 3), tl.load(plan + 4)
    step = (position >> STEP_SHIFT) & _STEP_MASK
    ordinal = step + tl.where(position >= FIRST_STEP, _WARMUP_STEPS, 0)
    round_id = ((ordinal * layers + layer) * 2 + microbatch).to(tl.uint32)
    shift = tl.zeros([], tl.int32)
    if by != 0:
        shift = (step // every * by % experts).to(tl.int32)
    return round_id, _mix(seed.to(tl.uint32) + round_id * _word(_ROUND_FACTOR)), shift


@triton.jit
def token_id(rank, token):
    return (rank.to(tl.uint32) << TOKEN_BITS) | token.to(tl.uint32)


@triton.jit
def key_of(start, token_id):
    return _mix(start ^ token_id)


@triton.jit
def experts_of(pool, key, shift, slots, POOL: tl.constexpr, K: tl.constexpr, E: tl.constexpr):
    """-1 in the slots from K on."""
    row = ((key >> _WINDOW_BITS) & (POOL - 1)).to(tl.int32)
    chosen = tl.load(pool + row * K + slots, mask=slots < K, other=0) + shift
    return tl.where(slots < K, tl.where(chosen >= E, chosen - E, chosen), -1)


@triton.jit
def weights_of(key, slots):
    return ((key >> (slots % 32).to(tl.uint32)) & 1).to(tl.int32) + 1


@triton.jit
def scale_exponents(key, blocks):
    """Biased as in FP32."""
    return (((key >> 28).to(tl.int32) + 3 * blocks) & 7) + 123


@triton.jit
def scale_words(key, words, FP8: tl.constexpr):
    """The bits of float32 scales, or if FP8 is 4, of four UE8M0 scales each."""
    if FP8 == 4:
        bits = scale_exponents(key, 4 * words)
        for byte in tl.static_range(1, 4):
            bits |= scale_exponents(key, 4 * words + byte) << (8 * byte)
    else:
        bits = scale_exponents(key, words) << 23
    return bits


@triton.jit
def as_listed(local, weights, slots, SORTED: tl.constexpr):
    """A row's local experts and their weights: if SORTED, first and in ascending order."""
    if SORTED:
        before = (local[None, :] >= 0) & (local[None, :] < local[:, None])
        place = tl.where(local >= 0, tl.sum(before.to(tl.int32), axis=1), -1)
        moves = place[:, None] == slots[None, :]
        weights = tl.max(tl.where(moves, weights[:, None], 0), axis=0)
        local = tl.max(tl.where(moves, local[:, None], -1), axis=0)
    return local, weights


@triton.jit
def load_pairs(row, indices, mask, FP8: tl.constexpr, LAST_USE: tl.constexpr = False):
    """What is read for the last time makes room in the cache for what the library reads next."""
    # A thread takes four pairs, which is as many as it can store at once as BF16.
    pointers = tl.max_contiguous(row + indices, 4)
    pairs = tl.load(pointers, mask=mask, other=0, eviction_policy="evict_first" if LAST_USE else "")
    pairs = pairs.to(tl.int32)
    if FP8:
        pairs &= 0xFFFF
    return pairs


@triton.jit
def body_of(table, key, pairs, mask, FP8: tl.constexpr):
    """`pairs` count from the start of the row."""
    window = (key & _WINDOW_MASK).to(tl.int32) * _WINDOW_PAIRS
    return load_pairs(table + tl.multiple_of(window, _WINDOW_PAIRS), pairs, mask, FP8)


@triton.jit
def stamp_of(round_id, token_id, FP8: tl.constexpr):
    pairs = tl.arange(0, STAMP_PAIRS)
    word = tl.where(pairs < 4, token_id, round_id)
    byte = ((word >> (pairs % 4 * 8).to(tl.uint32)) & 0xFF).to(tl.int32)
    if FP8:
        nibbles = (byte & 15) | (byte >> 4 << 8)
        return ((nibbles & 0x0808) << 4) | 0x3838 | (nibbles & 0x0707)
    else:
        nibbles = (byte & 15) | (byte >> 4 << 16)
        return ((nibbles & 0x00080008) << 12) | 0x3F803F80 | ((nibbles & 0x00070007) << 4)


@triton.jit
def claimed_id(stamp, FP8: tl.constexpr):
    """The token id in a stamp's first four pairs."""
    if FP8:
        nibbles = ((stamp >> 4) & 0x0808) | (stamp & 0x0707)
        byte = (nibbles & 15) | (nibbles >> 8 << 4)
    else:
        nibbles = ((stamp >> 12) & 0x00080008) | ((stamp >> 4) & 0x00070007)
        byte = (nibbles & 15) | (nibbles >> 16 << 4)
    pairs = tl.arange(0, STAMP_PAIRS)
    return tl.sum(tl.where(pairs < 4, byte << (pairs % 4 * 8), 0)).to(tl.uint32)


@triton.jit
def _widen(values):
    """An FP8 pair with each byte at the bottom of its own 16 bits."""
    return (values & 0xFF) | (values >> 8 << 16)


@triton.jit
def as_sent(values, key, pairs, CASTS: tl.constexpr):
    """For a library that casts to FP8 itself, the BF16 pairs that it turns into `values`."""
    if CASTS:
        wide = _widen(values)
        bias = (scale_exponents(key, pairs // 64) - 7) * 0x00800080
        values = ((wide & 0x00800080) << 8) | (((wide & 0x007F007F) << 4) + bias)
    return values


@triton.jit
def output_of(values, magnitude, FP8: tl.constexpr):
    """BF16 pairs: each element's sign times a small whole `magnitude`."""
    if FP8:
        values = _widen(values) << 8
    bits = (magnitude.to(tl.float32).to(tl.int32, bitcast=True) >> 16) & 0x7FFF
    return (values & ~0x7FFF7FFF) | (bits * 0x00010001)

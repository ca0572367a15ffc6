# mypy: ignore-errors
"""What one program does with one row: it makes it, checks it, or passes it through an expert.

These kernels are short, so their time is mostly a chain of waits for memory. Each function
therefore asks for all that it can before it stores or reduces anything.
"""

import triton
import triton.language as tl

from stress.targets.synthetic.rank import kernel_parts as parts
from stress.targets.synthetic.rank.kernel_parts import STAMP_PAIRS


@triton.jit
def _body_block(first, H2, BLOCK):
    """The pairs of one block, and which of them belong to the body. Blocks keep rows aligned."""
    pairs = first + tl.arange(0, BLOCK)
    return pairs, (pairs >= STAMP_PAIRS) & (pairs < H2)


@triton.jit
def _put(pointers, values, mask, WRITE: tl.constexpr):
    """Writes the values, or gives a word that is not zero for each that memory does not hold."""
    values = values.to(pointers.dtype.element_ty)
    if WRITE:
        tl.store(pointers, values, mask=mask)
        return tl.zeros(values.shape, tl.int32)
    else:
        return (mask & (tl.load(pointers, mask=mask) != values)).to(tl.int32)


@triton.jit
def _put_scales(scales, stride, key, H2, SP, FP8, WRITE: tl.constexpr):
    words = tl.arange(0, SP)
    bits = parts.scale_words(key, words, FP8)
    return _put(scales + words * stride, bits, words < H2 // 64 // FP8, WRITE)


@triton.jit
def _any(words):
    return tl.max((words != 0).to(tl.int32)) != 0


@triton.jit
def sent_row(
    x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
    POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, WRITE: tl.constexpr,
):  # fmt: skip
    """Writes a token of the batch, or says whether it is no longer as it was written."""
    token_id = parts.token_id(rank, token)
    key = parts.key_of(start, token_id)
    row = x + token.to(tl.int64) * H2
    head, slots = tl.arange(0, STAMP_PAIRS), tl.arange(0, KP)
    chosen = parts.experts_of(pool, key, shift, slots, POOL, K, E)
    in_body = tl.zeros([BLOCK], tl.int32)
    for first in tl.static_range(0, H2, BLOCK):
        pairs, is_body = _body_block(first, H2, BLOCK)
        body = parts.as_sent(parts.body_of(table, key, pairs, is_body, FP8), key, pairs, CASTS)
        in_body |= _put(row + pairs, body, is_body, WRITE)
    stamp = parts.as_sent(parts.stamp_of(round_id, token_id, FP8), key, head, CASTS)
    in_stamp = _put(row + head, stamp, head < H2, WRITE)
    weights = parts.weights_of(key, slots).to(tl.float32).to(tl.int32, bitcast=True)
    in_routing = _put(topk_idx + token * K + slots, chosen, slots < K, WRITE)
    in_routing |= _put(topk_weights + token * K + slots, weights, slots < K, WRITE)
    wrong = tl.zeros([], tl.int1)
    if FP8 and not CASTS:
        wrong = _any(_put_scales(scales + token * (H2 // 64 // FP8), 1, key, H2, SP, FP8, WRITE))
    return wrong | _any(in_body) | _any(in_stamp) | _any(in_routing)


@triton.jit
def expert_row(
    x, scales, scale_stride, topk_idx, topk_weights, out, checksum, table, pool, gains, tokens,
    round_id, start, shift, rank, expert,
    POOL, K, KP, E, L, R, MAX_T, H2, BLOCK, SP, FP8, BY_EXPERT, CHECKED, SORTED,
):  # fmt: skip
    """Writes a received row's expert output, and checks the row while it is at hand.

    Returns whether it is right and due here, its sender, and its place in `seen`.
    """
    head, slots = tl.arange(0, STAMP_PAIRS), tl.arange(0, KP)
    stamp = parts.load_pairs(x, head, head < H2, FP8)
    pairs, is_body = _body_block(0, H2, BLOCK)
    body = parts.load_pairs(x, pairs, is_body, FP8, LAST_USE=True)
    if BY_EXPERT:
        magnitude = tl.load(gains + rank * L + expert)
    else:
        local = tl.load(topk_idx + slots, mask=slots < K, other=-1)
        weights = tl.load(topk_weights + slots, mask=slots < K, other=0)
        weights = weights.to(tl.float32, bitcast=True)
        ours = (local >= 0) & (local < L)
        gain = tl.load(gains + rank * L + local, mask=ours, other=0)

    # An unchecked step uses nothing of the check, so the compiler leaves it out.
    token_id = parts.claimed_id(stamp, FP8)
    key = parts.key_of(start, token_id)
    sender = (token_id >> parts.TOKEN_BITS).to(tl.int32)
    token = (token_id & parts.TOKEN_MASK).to(tl.int32)
    senders_tokens = tl.load(tokens + sender, mask=sender < R, other=0)
    due = parts.experts_of(pool, key, shift, slots, POOL, K, E) - rank * L
    due_body = parts.body_of(table, key, pairs, is_body, FP8)
    if FP8:
        in_scales = _put_scales(scales, scale_stride, key, H2, SP, FP8, False)

    if not BY_EXPERT:
        magnitude = tl.sum(tl.where(ours, weights * gain, 0.0))
    in_body, sums = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in tl.static_range(0, H2, BLOCK):
        in_body |= body ^ due_body
        targets, writes, outputs = out + pairs, is_body, parts.output_of(body, magnitude, FP8)
        if first + BLOCK < H2:
            pairs, is_body = _body_block(first + BLOCK, H2, BLOCK)
            body = parts.load_pairs(x, pairs, is_body, FP8, LAST_USE=True)
            due_body = parts.body_of(table, key, pairs, is_body, FP8)
        tl.store(targets, outputs, mask=writes)
        sums += tl.where(writes, outputs, 0)
    stamp_outputs = parts.output_of(stamp, magnitude, FP8)
    tl.store(out + head, stamp_outputs)
    if CHECKED:
        tl.store(checksum, tl.sum(sums) + tl.sum(stamp_outputs))

    wrong = _any(in_body) | _any(stamp ^ parts.stamp_of(round_id, token_id, FP8))
    wrong |= token >= senders_tokens
    if FP8:
        wrong |= _any(in_scales)
    due = tl.where((due >= 0) & (due < L), due, -1)
    tag = sender * MAX_T + token
    if BY_EXPERT:
        slot = tl.max(tl.where(due == expert, slots, -1))
        wrong |= slot < 0
        tag = tag * K + slot
    else:
        due, due_weights = parts.as_listed(due, parts.weights_of(key, slots), slots, SORTED)
        reweighted = (due >= 0) & (weights != due_weights)
        wrong |= (tl.max(due) < 0) | _any((local != due) | reweighted)
    return wrong == 0, sender, tag


@triton.jit
def output_changed(out, checksum, H2, BLOCK):
    """Whether an expert's output no longer has the sum that it had when it was written."""
    due, sums = tl.load(checksum), tl.zeros([BLOCK], tl.int32)
    for first in tl.static_range(0, H2, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        sums += tl.load(out + pairs, mask=pairs < H2, other=0, eviction_policy="evict_first")
    return tl.sum(sums) != due


@triton.jit
def combined_is_wrong(
    row, table, pool, gains, mask, round_id, start, shift, token_id,
    POOL, K, KP, E, L, H2, BLOCK, FP8, SHRINKS,
):  # fmt: skip
    key = parts.key_of(start, token_id)
    head, slots = tl.arange(0, STAMP_PAIRS), tl.arange(0, KP)
    chosen = parts.experts_of(pool, key, shift, slots, POOL, K, E)
    stamp = tl.load(row + head)
    pairs, is_body = _body_block(0, H2, BLOCK)
    body = tl.load(row + pairs, mask=is_body)
    sent = parts.body_of(table, key, pairs, is_body, FP8)
    live = slots < K
    if SHRINKS:
        live &= tl.load(mask + chosen // L, mask=slots < K, other=0) == 0
    magnitude = tl.sum(parts.weights_of(key, slots) * tl.load(gains + chosen, mask=live, other=0))
    in_body = tl.zeros([BLOCK], tl.int32)
    for first in tl.static_range(0, H2, BLOCK):
        if first > 0:
            pairs, is_body = _body_block(first, H2, BLOCK)
            body = tl.load(row + pairs, mask=is_body)
            sent = parts.body_of(table, key, pairs, is_body, FP8)
        in_body |= tl.where(is_body, body ^ parts.output_of(sent, magnitude, FP8), 0)
    in_stamp = stamp ^ parts.output_of(parts.stamp_of(round_id, token_id, FP8), magnitude, FP8)
    # A token whose experts are all masked sums to a zero of either sign.
    matters = tl.where(magnitude == 0, 0x7FFF7FFF, -1)
    return _any(in_body & matters) | _any(in_stamp & matters)

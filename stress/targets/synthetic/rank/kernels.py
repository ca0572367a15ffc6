# mypy: ignore-errors
"""The kernels of a round: `prepare`, `experts` and `verify`, and `mark` between them.

Nothing here is read back by the host. The step comes from the device's own state, so a captured
graph makes fresh rows, and writes true markers, at every replay. Floats are passed as their bits.

Shapes: H2 pairs in a row, K top-k, L local experts, E experts, R ranks, T this rank's tokens, and
MAX_T the most that any rank has. KP is K, and SP the words of scales, rounded up to a power of 2.
FP8 is 0 for BF16, and else the scales in a word: 1 float32, or 4 of UE8M0.
"""

import triton
import triton.language as tl

from stress.targets.synthetic.rank import kernel_parts as parts
from stress.targets.synthetic.rank.kernel_parts import STAMP_PAIRS
from stress.targets.synthetic.rank.mismatches import Check

RECEIVED, LOST, SENT, EXPERT_OUTPUT, COMBINED = (tl.constexpr(int(check)) for check in Check)
ON_ARRIVAL = tl.constexpr(1 << Check.RECEIVED | 1 << Check.LOST)
TOKENS_AT_ONCE = tl.constexpr(128)
# Values that change from call to call, or from rank to rank, must not each cost a compilation.
_VARYING = ["marked_layer", "points", "layer", "microbatch", "rank"]


@triton.jit(do_not_specialize=["position", "value"])
def mark_stage(state, ring, progress, position: tl.int64, value: tl.int64, RING: tl.constexpr):
    count = tl.load(state + parts.MARKERS)
    parts.write_marker(ring, count, position, parts.now_ns(), value, RING)
    tl.store(state + parts.MARKERS, count + 1)
    if position & parts.POINT_MASK == 0:
        tl.store(state + parts.STEP, position)
        tl.store(progress, position | tl.load(state + parts.MISMATCHES))


@triton.jit(do_not_specialize=["offset", "value"])
def mark_now(state, ring, offset: tl.int64, value: tl.int64, RING: tl.constexpr):
    """`offset` is a layer and a point within the current step."""
    count = tl.load(state + parts.MARKERS)
    position = tl.load(state + parts.STEP) + offset
    parts.write_marker(ring, count, position, parts.now_ns(), value, RING)
    tl.store(state + parts.MARKERS, count + 1)


@triton.jit
def read_clock(out):
    tl.store(out, parts.now_ns())


@triton.jit
def _due_here(pool, tokens, mask, start, shift, rank, block, MAX_T, POOL, K, KP, E, L, SHRINKS):
    """For one block of all ranks' tokens: their sender, indices, and which slots come here."""
    block = tl.cast(block, tl.int32)
    sender = block // tl.cdiv(MAX_T, TOKENS_AT_ONCE)
    token = block % tl.cdiv(MAX_T, TOKENS_AT_ONCE) * TOKENS_AT_ONCE + tl.arange(0, TOKENS_AT_ONCE)
    keys = parts.key_of(start, parts.token_id(sender, token))
    local = parts.experts_of(pool, keys[:, None], shift, tl.arange(0, KP)[None, :], POOL, K, E)
    local -= rank * L
    here = (local >= 0) & (local < L) & (token < tl.load(tokens + sender))[:, None]
    if SHRINKS:
        here &= tl.load(mask + sender) == 0
    return sender, token, local, here


@triton.jit(do_not_specialize=[*_VARYING, "checked_batches"])
def mark(
    state, ring, marked_layer, points, plan, pool, notes, tokens, mask, seen, progress,
    layer, microbatch, rank, checked_batches,
    RING: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr, KP: tl.constexpr, E: tl.constexpr,
    L: tl.constexpr, R: tl.constexpr, MAX_T: tl.constexpr, BY_EXPERT: tl.constexpr,
    SHRINKS: tl.constexpr,
):  # fmt: skip
    """Writes markers.

    Unless `layer` is -1, it first settles the balance of that batch's rows. Unless
    `checked_batches` is -1, it then ends the step.
    """
    rows = tl.full([], -1, tl.int64)
    # A flag that this launch raises is left for the next, when its exhibit is sure to be out.
    mismatches = tl.load(state + parts.MISMATCHES)
    if layer >= 0:
        rows = tl.load(state + parts.ROWS)
        balance = tl.load(state + parts.BALANCE)
        tl.debug_barrier()
        tl.store(state + parts.ROWS, 0)
        tl.store(state + parts.BALANCE, 0)
        # No row was doubled or foreign, or `experts` said so. So too few rows means a lost one.
        if (balance > 0) & (mismatches & ON_ARRIVAL == 0):
            round_id, start, shift = parts.this_round(state, plan, layer, microbatch)
            for block in range(R * tl.cdiv(MAX_T, TOKENS_AT_ONCE)):
                sender, token, local, here = _due_here(
                    pool, tokens, mask, start, shift, rank, block, MAX_T, POOL, K, KP, E, L, SHRINKS
                )
                tag = (sender * MAX_T + token)[:, None] + tl.zeros([1, KP], tl.int32)
                if BY_EXPERT:
                    tag = tag * K + tl.arange(0, KP)[None, :]
                lost = here & (tl.load(seen + tag, mask=here) != round_id.to(tl.int32))
                which = tl.max(tl.where(lost, token[:, None].to(tl.int64) * L + local, -1))
                if which >= 0:
                    row = parts.token_id(sender, which // L)
                    parts.claim(state, notes, LOST, layer, microbatch, row, which % L)
    parts.write_markers(state, ring, marked_layer, points, rows, RING)
    step = tl.load(state + parts.STEP)
    if checked_batches >= 0:
        total = tl.load(state + parts.CHECKED) + tl.where(
            step >= parts.FIRST_STEP, checked_batches, 0
        )
        step += parts.ONE_STEP
        tl.debug_barrier()
        tl.store(state + parts.STEP, step)
        tl.store(state + parts.CHECKED, total)
        tl.store(progress + 1, total)
    if (checked_batches >= 0) | (mismatches != 0):
        tl.store(progress, step | mismatches)


@triton.jit
def _sent_row(
    x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
    POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, WRITE: tl.constexpr,
):  # fmt: skip
    """Writes a token of the batch, or counts the words in which it is not as it was written."""
    token_id = parts.token_id(rank, token)
    key = parts.key_of(start, token_id)
    row = x + token.to(tl.int64) * H2
    head, slots = tl.arange(0, STAMP_PAIRS), tl.arange(0, KP)
    stamp = parts.as_sent(parts.stamp_of(round_id, token_id, FP8), key, head, CASTS)
    wrong = _put(row + head, stamp, head < H2, WRITE)
    for first in tl.static_range(STAMP_PAIRS, H2, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        body = parts.as_sent(parts.body_of(table, key, pairs, pairs < H2, FP8), key, pairs, CASTS)
        wrong += _put(row + pairs, body, pairs < H2, WRITE)
    if FP8 and not CASTS:
        blocks = tl.arange(0, SP)
        bits = parts.scale_words(key, blocks, FP8)
        words: tl.constexpr = H2 // 64 // FP8
        wrong += _put(scales + token * words + blocks, bits, blocks < words, WRITE)
    chosen = parts.experts_of(pool, key, shift, slots, POOL, K, E)
    weights = parts.weights_of(key, slots).to(tl.float32).to(tl.int32, bitcast=True)
    wrong += _put(topk_idx + token * K + slots, chosen, slots < K, WRITE)
    return wrong + _put(topk_weights + token * K + slots, weights, slots < K, WRITE)


@triton.jit
def _put(pointers, values, mask, WRITE: tl.constexpr):
    values = values.to(pointers.dtype.element_ty)
    if WRITE:
        tl.store(pointers, values, mask=mask)
        return tl.zeros([], tl.int32)
    else:
        return tl.sum((mask & (tl.load(pointers, mask=mask) != values)).to(tl.int32))


@triton.jit(do_not_specialize=[*_VARYING, "T"])
def prepare(
    state, ring, marked_layer, points, plan, pool, table, x, scales, topk_idx, topk_weights,
    layer, microbatch, rank, T,
    RING: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr, KP: tl.constexpr, E: tl.constexpr,
    H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr, FP8: tl.constexpr,
    CASTS: tl.constexpr,
):  # fmt: skip
    """Program 0 writes the markers, and each of the next T makes a token."""
    token = tl.program_id(0) - 1
    if token < 0:
        parts.write_markers(state, ring, marked_layer, points, -1, RING)
    else:
        round_id, start, shift = parts.this_round(state, plan, layer, microbatch)
        _sent_row(
            x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
            POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, True,
        )  # fmt: skip


@triton.jit
def _valid_rows(counts, expert, N, COUNTED: tl.constexpr):
    if COUNTED:
        return tl.minimum(tl.load(counts + expert).to(tl.int32), N)
    else:
        return N


@triton.jit(do_not_specialize=[*_VARYING, "N", "lanes", "by_expert", "by_row", "by_block"])
def experts(
    state, ring, marked_layer, points, plan, pool, table, gains, notes, exhibits, tokens, mask,
    seen, peer_rows, x, scales, topk_idx, topk_weights, counts, out, checksums,
    layer, microbatch, rank, N, lanes, by_expert, by_row, by_block,
    RING: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr, KP: tl.constexpr, E: tl.constexpr,
    L: tl.constexpr, R: tl.constexpr, MAX_T: tl.constexpr, H2: tl.constexpr, BLOCK: tl.constexpr,
    SP: tl.constexpr, FP8: tl.constexpr, BY_EXPERT: tl.constexpr, SHRINKS: tl.constexpr,
    EXHIBIT: tl.constexpr, COUNTED: tl.constexpr, CHECKED: tl.constexpr, SORTED: tl.constexpr,
):  # fmt: skip
    """Checks each received row and makes its expert output, reading it once for both.

    Program 0 writes the markers. The next ones add the rows that are due to the balance, and the
    rest take the rows, `lanes` programs to an expert, and subtract them. `by_*` are the strides of
    the scales.
    """
    program = tl.program_id(0) - 1
    counters: tl.constexpr = R * ((MAX_T + TOKENS_AT_ONCE - 1) // TOKENS_AT_ONCE)
    if program < 0:
        parts.write_markers(state, ring, marked_layer, points, -1, RING)
    elif program < counters:
        if CHECKED:
            _id, start, shift = parts.this_round(state, plan, layer, microbatch)
            _sender, _token, _local, here = _due_here(
                pool, tokens, mask, start, shift, rank, program, MAX_T, POOL, K, KP, E, L, SHRINKS
            )
            due = here.to(tl.int32) if BY_EXPERT else tl.max(here.to(tl.int32), axis=1)
            tl.atomic_add(state + parts.BALANCE, tl.sum(due).to(tl.int64), sem="relaxed")
    else:
        expert, lane = (program - counters) // lanes, (program - counters) % lanes
        for row in range(lane, _valid_rows(counts, expert, N, COUNTED), lanes):
            index = expert.to(tl.int64) * N + row
            _expert_row(
                state, plan, pool, table, gains, notes, exhibits, tokens, mask, seen, peer_rows,
                x + index * H2, scales + expert.to(tl.int64) * by_expert + row * by_row, by_block,
                topk_idx + index * K, topk_weights + index * K, out + index * H2, checksums + index,
                layer, microbatch, rank, expert, row,
                POOL, K, KP, E, L, R, MAX_T, H2, BLOCK, SP, FP8, BY_EXPERT, SHRINKS, EXHIBIT,
                CHECKED, SORTED,
            )  # fmt: skip


@triton.jit
def _expert_row(
    state, plan, pool, table, gains, notes, exhibits, tokens, mask, seen, peer_rows,
    x, scales, scale_stride, topk_idx, topk_weights, out, checksum,
    layer, microbatch, rank, expert, row,
    POOL, K, KP, E, L, R, MAX_T, H2, BLOCK, SP, FP8, BY_EXPERT, SHRINKS, EXHIBIT, CHECKED, SORTED,
):  # fmt: skip
    head, slots = tl.arange(0, STAMP_PAIRS), tl.arange(0, KP)
    stamp = parts.load_pairs(x + head, head < H2, FP8)
    if BY_EXPERT:
        magnitude = tl.load(gains + rank * L + expert)
    else:
        local = tl.load(topk_idx + slots, mask=slots < K, other=-1)
        weights = tl.load(topk_weights + slots, mask=slots < K, other=0).to(
            tl.float32, bitcast=True
        )
        ours = (local >= 0) & (local < L)
        products = weights * tl.load(gains + rank * L + local, mask=ours, other=0)
        magnitude = tl.sum(tl.where(ours, products, 0.0))
    output = parts.output_of(stamp, magnitude, FP8)
    tl.store(out + head, output)
    if CHECKED:
        round_id, start, shift = parts.this_round(state, plan, layer, microbatch)
        token_id = parts.claimed_id(stamp, FP8)
        key = parts.key_of(start, token_id)
        total = tl.sum(output)
        wrong = tl.sum((stamp != parts.stamp_of(round_id, token_id, FP8)).to(tl.int32))
    for first in tl.static_range(STAMP_PAIRS, H2, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        body = parts.load_pairs(x + pairs, pairs < H2, FP8)
        outputs = parts.output_of(body, magnitude, FP8)
        tl.store(out + pairs, outputs, mask=pairs < H2)
        if CHECKED:
            differs = body != parts.body_of(table, key, pairs, pairs < H2, FP8)
            # One reduction for both: the checksum in the top half, the count in the bottom.
            both = tl.sum((tl.where(pairs < H2, outputs, 0).to(tl.int64) << 32) + differs)
            total += (both >> 32).to(tl.int32)
            wrong += both.to(tl.int32)
    if CHECKED:
        tl.store(checksum, total)
        if FP8:
            blocks = tl.arange(0, SP)
            bits = parts.scale_words(key, blocks, FP8)
            wrong += _put(scales + blocks * scale_stride, bits, blocks < H2 // 64 // FP8, False)
        sender = (token_id >> parts.TOKEN_BITS).to(tl.int32)
        token = (token_id & parts.TOKEN_MASK).to(tl.int32)
        exists = token < tl.load(tokens + sender, mask=sender < R, other=0)
        due = parts.experts_of(pool, key, shift, slots, POOL, K, E) - rank * L
        due = tl.where((due >= 0) & (due < L), due, -1)
        tag = sender * MAX_T + token
        if BY_EXPERT:
            slot = tl.max(tl.where(due == expert, slots, -1))
            exists &= slot >= 0
            tag = tag * K + slot
        else:
            exists &= tl.max(due) >= 0
            due, due_weights = parts.as_listed(due, parts.weights_of(key, slots), slots, SORTED)
            reweighted = (due >= 0) & (weights != due_weights)
            wrong += tl.sum(((local != due) | reweighted).to(tl.int32))
        good = exists & (wrong == 0)
        if good:
            stamped = round_id.to(tl.int32)
            good = tl.atomic_xchg(seen + tag, stamped, sem="relaxed") != stamped
        if good:
            tl.atomic_add(state + parts.ROWS, 1, sem="relaxed")
            if tl.load(state + parts.STEP) >= parts.FIRST_STEP:
                tl.atomic_add(peer_rows + sender, 1, sem="relaxed")
            counts = tl.load(mask + sender) == 0 if SHRINKS else good
            tl.atomic_add(state + parts.BALANCE, -counts.to(tl.int64), sem="relaxed")
        elif parts.claim(state, notes, RECEIVED, layer, microbatch, row, expert):
            exhibit = exhibits + RECEIVED * EXHIBIT
            parts.copy_words(exhibit, x, H2)
            if FP8:
                parts.copy_words(exhibit + H2, scales, H2 // 64 // FP8, scale_stride)
            if not BY_EXPERT:
                parts.copy_words(exhibit + H2 + SP, topk_idx, K)
                parts.copy_words(exhibit + H2 + SP + K, topk_weights, K)


@triton.jit(do_not_specialize=[*_VARYING, "T", "N", "lanes"])
def verify(
    state, ring, marked_layer, points, plan, pool, table, gains, notes, exhibits, mask,
    x, scales, topk_idx, topk_weights, counts, out, checksums, combined,
    layer, microbatch, rank, T, N, lanes,
    RING: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr, KP: tl.constexpr, E: tl.constexpr,
    L: tl.constexpr, R: tl.constexpr, H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr,
    FP8: tl.constexpr, CASTS: tl.constexpr, SHRINKS: tl.constexpr, EXHIBIT: tl.constexpr,
    COUNTED: tl.constexpr,
):  # fmt: skip
    """After program 0's markers: T combined tokens, T tokens as sent, then the expert outputs."""
    program = tl.program_id(0) - 1
    if program < 0:
        parts.write_markers(state, ring, marked_layer, points, -1, RING)
    elif program < T:
        round_id, start, shift = parts.this_round(state, plan, layer, microbatch)
        summed = combined + program.to(tl.int64) * H2
        wrong = _combined_row(
            summed, table, pool, gains, mask, round_id, start, shift, parts.token_id(rank, program),
            POOL, K, KP, E, L, H2, BLOCK, FP8, SHRINKS,
        )  # fmt: skip
        if wrong != 0:
            if parts.claim(state, notes, COMBINED, layer, microbatch, program, program * 0):
                parts.copy_words(exhibits + COMBINED * EXHIBIT, summed, H2)
                if SHRINKS:
                    parts.copy_words(exhibits + COMBINED * EXHIBIT + H2, mask, R)
    elif program < 2 * T:
        round_id, start, shift = parts.this_round(state, plan, layer, microbatch)
        token = program - T
        wrong = _sent_row(
            x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
            POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, False,
        )  # fmt: skip
        if wrong != 0:
            if parts.claim(state, notes, SENT, layer, microbatch, token, token * 0):
                parts.copy_words(exhibits + SENT * EXHIBIT, x + token.to(tl.int64) * H2, H2)
                if FP8 and not CASTS:
                    own_scales = scales + token * (H2 // 64 // FP8)
                    parts.copy_words(exhibits + SENT * EXHIBIT + H2, own_scales, H2 // 64 // FP8)
    else:
        expert, lane = (program - 2 * T) // lanes, (program - 2 * T) % lanes
        for row in range(lane, _valid_rows(counts, expert, N, COUNTED), lanes):
            index = expert.to(tl.int64) * N + row
            total = tl.load(checksums + index)
            for first in tl.static_range(0, H2, BLOCK):
                pairs = first + tl.arange(0, BLOCK)
                total -= tl.sum(tl.load(out + index * H2 + pairs, mask=pairs < H2, other=0))
            if total != 0:
                parts.claim(state, notes, EXPERT_OUTPUT, layer, microbatch, row, expert)


@triton.jit
def _combined_row(
    row, table, pool, gains, mask, round_id, start, shift, token_id,
    POOL, K, KP, E, L, H2, BLOCK, FP8, SHRINKS,
):  # fmt: skip
    key = parts.key_of(start, token_id)
    head, slots = tl.arange(0, STAMP_PAIRS), tl.arange(0, KP)
    chosen = parts.experts_of(pool, key, shift, slots, POOL, K, E)
    live = slots < K
    if SHRINKS:
        live &= tl.load(mask + chosen // L, mask=slots < K, other=0) == 0
    magnitude = tl.sum(parts.weights_of(key, slots) * tl.load(gains + chosen, mask=live, other=0))
    # A token whose experts are all masked sums to a zero of either sign.
    matters = tl.where(magnitude == 0, 0x7FFF7FFF, -1)
    due = parts.output_of(parts.stamp_of(round_id, token_id, FP8), magnitude, FP8)
    wrong = tl.sum(((tl.load(row + head) ^ due) & matters != 0).to(tl.int32))
    for first in tl.static_range(STAMP_PAIRS, H2, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        outputs = parts.output_of(parts.body_of(table, key, pairs, pairs < H2, FP8), magnitude, FP8)
        differs = (tl.load(row + pairs, mask=pairs < H2) ^ outputs) & matters != 0
        wrong += tl.sum((differs & (pairs < H2)).to(tl.int32))
    return wrong

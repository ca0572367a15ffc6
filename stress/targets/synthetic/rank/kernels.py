# mypy: ignore-errors
"""The kernels of a round: `prepare`, `experts` and `verify`, and the kernels of lone markers.

Nothing here is read back by the host. The step comes from the device's own state, so a captured
graph makes fresh rows, and writes true markers, at every replay. Floats are passed as their bits.

A round's kernels write the markers on both sides of them: program 0 those `before`, and the
program that ends last those `after`. So a round needs no other launch.

Shapes: H2 pairs in a row, K top-k, L local experts, E experts, R ranks, T this rank's tokens, and
MAX_T the most that any rank has. Received rows come in G groups of N: one for each expert, or a
single one. KP is K, GP is G, and SP the words of scales, each rounded up to a power of 2.
FP8 is 0 for BF16, and else the scales in a word: 1 float32, or 4 of UE8M0.
"""

import triton
import triton.language as tl

from stress.targets.synthetic.rank import kernel_parts as parts
from stress.targets.synthetic.rank import kernel_rows as rows
from stress.targets.synthetic.rank import kernel_state as own
from stress.targets.synthetic.rank.mismatches import Check

RECEIVED, LOST, SENT, EXPERT_OUTPUT, COMBINED = (tl.constexpr(int(check)) for check in Check)
ON_ARRIVAL = tl.constexpr(1 << Check.RECEIVED | 1 << Check.LOST)
TOKENS_AT_ONCE = tl.constexpr(128)
# Values that change from call to call, or from rank to rank, must not each cost a compilation.
_VARYING = ["before", "after", "checked_batches", "layer", "microbatch", "rank"]


@triton.jit(do_not_specialize=["position", "value"])
def mark_stage(state, ring, progress, position: tl.int64, value: tl.int64, RING: tl.constexpr):
    count = tl.load(state + own.MARKERS)
    own.write_marker(ring, count, position, own.now_ns(), value, RING)
    tl.store(state + own.MARKERS, count + 1)
    if position & own.POINT_MASK == 0:
        tl.store(state + own.STEP, position)
        tl.store(progress, position | tl.load(state + own.MISMATCHES))


@triton.jit(do_not_specialize=["offset", "value"])
def mark_now(state, ring, offset: tl.int64, value: tl.int64, RING: tl.constexpr):
    """`offset` is a layer and a point within the current step."""
    count = tl.load(state + own.MARKERS)
    position = tl.load(state + own.STEP) + offset
    own.write_marker(ring, count, position, own.now_ns(), value, RING)
    tl.store(state + own.MARKERS, count + 1)


@triton.jit(do_not_specialize=["after", "checked_batches"])
def mark(state, ring, progress, after: tl.int64, checked_batches, RING: tl.constexpr):
    """For markers that have no kernel of the round next to them."""
    count, step = tl.load(state + own.MARKERS), tl.load(state + own.STEP)
    counted = tl.load(state + own.ROWS)
    own.close(state, ring, progress, count, step, after, counted, checked_batches, RING)


@triton.jit
def read_clock(out):
    tl.store(out, own.now_ns())


@triton.jit
def _open(state, ring, before, RING, EARLY):
    """Returns the step, and the record at which the markers after this kernel begin."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    count, step = tl.load(state + own.MARKERS), tl.load(state + own.STEP)
    if tl.program_id(0) == 0:
        own.write_markers(ring, count, step, before, tl.load(state + own.ROWS), RING)
    return step, count + own.size_of(before)


@triton.jit(do_not_specialize=_VARYING)
def prepare(
    state, ring, progress, before: tl.int64, after: tl.int64, checked_batches,
    plan, pool, table, x, scales, topk_idx, topk_weights, layer, microbatch, rank,
    RING: tl.constexpr, EARLY: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr,
    KP: tl.constexpr, E: tl.constexpr, H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr,
    FP8: tl.constexpr, CASTS: tl.constexpr,
):  # fmt: skip
    """Each program after the first makes a token.

    No span ends with this kernel, so program 0 writes all the markers at once, and nobody has to
    find out who is last. It may not end a step, which the others would see.
    """
    step, count = _open(state, ring, before, RING, EARLY)
    token = tl.program_id(0) - 1
    if token < 0:
        own.close(state, ring, progress, count, step, after, -1, -1, RING)
    else:
        round_id, start, shift = parts.this_round(step, plan, layer, microbatch)
        rows.sent_row(
            x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
            POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, True,
        )  # fmt: skip


@triton.jit
def _group_ends(counts, N, G, GP, COUNTED):
    """The valid rows are numbered through all groups. This gives the number after each group."""
    groups = tl.arange(0, GP)
    if COUNTED:
        sizes = tl.load(counts + groups, mask=groups < G, other=0).to(tl.int32)
        return tl.cumsum(tl.minimum(tl.maximum(sizes, 0), N), 0)
    else:
        return tl.minimum(groups + 1, G) * N


@triton.jit
def _group_and_row(ends, number):
    earlier = ends <= number
    return tl.sum(earlier.to(tl.int32)), number - tl.max(tl.where(earlier, ends, 0))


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


@triton.jit(do_not_specialize=[*_VARYING, "N", "counters", "by_expert", "by_row", "by_block"])
def experts(
    state, ring, progress, before: tl.int64, after: tl.int64, checked_batches,
    plan, pool, table, gains, notes, exhibits, tokens, mask, seen, peer_rows,
    x, scales, topk_idx, topk_weights, counts, out, checksums,
    layer, microbatch, rank, N, counters, by_expert, by_row, by_block,
    RING: tl.constexpr, EARLY: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr,
    KP: tl.constexpr, E: tl.constexpr, L: tl.constexpr, R: tl.constexpr, MAX_T: tl.constexpr,
    G: tl.constexpr, GP: tl.constexpr, H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr,
    FP8: tl.constexpr, BY_EXPERT: tl.constexpr, SHRINKS: tl.constexpr, EXHIBIT: tl.constexpr,
    COUNTED: tl.constexpr, CHECKED: tl.constexpr, SORTED: tl.constexpr,
):  # fmt: skip
    """Checks each received row and makes its expert output, reading it once for both.

    After program 0, `counters` programs add the rows that are due to a balance. The rest share
    the rows that came, and subtract them. `by_*` are the strides of the scales.
    """
    step, count = _open(state, ring, before, RING, EARLY)
    ends = _group_ends(counts, N, G, GP, COUNTED)
    round_id, start, shift = parts.this_round(step, plan, layer, microbatch)
    blocks: tl.constexpr = R * ((MAX_T + TOKENS_AT_ONCE - 1) // TOKENS_AT_ONCE)
    program = tl.program_id(0) - 1
    good_rows, balance = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    if program >= counters:
        for number in range(program - counters, tl.max(ends), tl.num_programs(0) - 1 - counters):
            expert, row = _group_and_row(ends, number)
            index = expert.to(tl.int64) * N + row
            its_scales = scales + expert.to(tl.int64) * by_expert + row * by_row
            good, sender, tag = rows.expert_row(
                x + index * H2, its_scales, by_block, topk_idx + index * K,
                topk_weights + index * K, out + index * H2, checksums + index, table, pool, gains,
                tokens, round_id, start, shift, rank, expert,
                POOL, K, KP, E, L, R, MAX_T, H2, BLOCK, SP, FP8, BY_EXPERT, CHECKED, SORTED,
            )  # fmt: skip
            if CHECKED:
                if good:
                    stamped = round_id.to(tl.int32)
                    good = tl.atomic_xchg(seen + tag, stamped, sem="relaxed") != stamped
                if good:
                    good_rows += 1
                    balance -= (tl.load(mask + sender) == 0 if SHRINKS else good).to(tl.int64)
                    if step >= own.FIRST_STEP:
                        tl.atomic_add(peer_rows + sender, 1, sem="relaxed")
                elif own.claim(state, notes, RECEIVED, step, layer, microbatch, row, expert):
                    exhibit = exhibits + RECEIVED * EXHIBIT
                    own.copy_words(exhibit, x + index * H2, H2)
                    if FP8:
                        own.copy_words(exhibit + H2, its_scales, H2 // 64 // FP8, by_block)
                    if not BY_EXPERT:
                        own.copy_words(exhibit + H2 + SP, topk_idx + index * K, K)
                        own.copy_words(exhibit + H2 + SP + K, topk_weights + index * K, K)
                    own.announce(state, RECEIVED)
    elif program >= 0:
        for block in range(program, blocks, counters):
            _sender, _token, _local, here = _due_here(
                pool, tokens, mask, start, shift, rank, block, MAX_T, POOL, K, KP, E, L, SHRINKS
            )
            balance += tl.sum(here.to(tl.int32) if BY_EXPERT else tl.max(here.to(tl.int32), axis=1))

    sums = (good_rows << own.ROWS_SHIFT) + (balance << own.BALANCE_SHIFT)
    is_last, sums = own.add_to_tally(state, sums)
    if is_last:
        counted = tl.full([], -1, tl.int64)
        if CHECKED:
            counted = sums >> own.ROWS_SHIFT & own.ROWS_MASK
            if sums >> own.BALANCE_SHIFT > 0:
                _find_lost_row(
                    state, notes, pool, tokens, mask, seen, step, round_id, start, shift,
                    layer, microbatch, rank, blocks, MAX_T, POOL, K, KP, E, L, BY_EXPERT, SHRINKS,
                )  # fmt: skip
        tl.store(state + own.ROWS, counted)
        own.close(state, ring, progress, count, step, after, counted, checked_batches, RING)


@triton.jit
def _find_lost_row(
    state, notes, pool, tokens, mask, seen, step, round_id, start, shift,
    layer, microbatch, rank, blocks, MAX_T, POOL, K, KP, E, L, BY_EXPERT, SHRINKS,
):  # fmt: skip
    """Too few good rows came. Unless a bad one has already been claimed, one was lost."""
    if tl.atomic_or(state + own.CLAIMED, 0) & ON_ARRIVAL == 0:
        for block in range(blocks):
            sender, token, local, here = _due_here(
                pool, tokens, mask, start, shift, rank, block, MAX_T, POOL, K, KP, E, L, SHRINKS
            )
            tag = (sender * MAX_T + token)[:, None] + tl.zeros([1, KP], tl.int32)
            if BY_EXPERT:
                tag = tag * K + tl.arange(0, KP)[None, :]
            lost = here & (tl.load(seen + tag, mask=here, volatile=True) != round_id.to(tl.int32))
            which = tl.max(tl.where(lost, token[:, None].to(tl.int64) * L + local, -1))
            if which >= 0:
                row = parts.token_id(sender, which // L)
                if own.claim(state, notes, LOST, step, layer, microbatch, row, which % L):
                    own.announce(state, LOST)


@triton.jit(do_not_specialize=[*_VARYING, "T", "N", "checkers"])
def verify(
    state, ring, progress, before: tl.int64, after: tl.int64, checked_batches,
    plan, pool, table, gains, notes, exhibits, mask,
    x, scales, topk_idx, topk_weights, counts, out, checksums, combined,
    layer, microbatch, rank, T, N, checkers,
    RING: tl.constexpr, EARLY: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr,
    KP: tl.constexpr, E: tl.constexpr, L: tl.constexpr, R: tl.constexpr, G: tl.constexpr,
    GP: tl.constexpr, H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr, FP8: tl.constexpr,
    CASTS: tl.constexpr, SHRINKS: tl.constexpr, EXHIBIT: tl.constexpr, COUNTED: tl.constexpr,
):  # fmt: skip
    """After program 0, `checkers` programs share the combined tokens, as many the tokens as they
    were sent, and the rest the expert outputs."""
    step, count = _open(state, ring, before, RING, EARLY)
    round_id, start, shift = parts.this_round(step, plan, layer, microbatch)
    program = tl.program_id(0) - 1
    if program >= 2 * checkers:
        ends = _group_ends(counts, N, G, GP, COUNTED)
        programs = tl.num_programs(0) - 1 - 2 * checkers
        for number in range(program - 2 * checkers, tl.max(ends), programs):
            expert, row = _group_and_row(ends, number)
            index = expert.to(tl.int64) * N + row
            if rows.output_changed(out + index * H2, checksums + index, H2, BLOCK):
                if own.claim(state, notes, EXPERT_OUTPUT, step, layer, microbatch, row, expert):
                    own.announce(state, EXPERT_OUTPUT)
    elif program >= checkers:
        for number in range(program - checkers, T, checkers):
            token = tl.cast(number, tl.int32)
            if rows.sent_row(
                x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
                POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, False,
            ):  # fmt: skip
                if own.claim(state, notes, SENT, step, layer, microbatch, token, 0):
                    own.copy_words(exhibits + SENT * EXHIBIT, x + token.to(tl.int64) * H2, H2)
                    if FP8 and not CASTS:
                        its_scales = scales + token * (H2 // 64 // FP8)
                        own.copy_words(exhibits + SENT * EXHIBIT + H2, its_scales, H2 // 64 // FP8)
                    own.announce(state, SENT)
    elif program >= 0:
        for number in range(program, T, checkers):
            token = tl.cast(number, tl.int32)
            summed = combined + token.to(tl.int64) * H2
            if rows.combined_is_wrong(
                summed, table, pool, gains, mask, round_id, start, shift,
                parts.token_id(rank, token), POOL, K, KP, E, L, H2, BLOCK, FP8, SHRINKS,
            ):  # fmt: skip
                if own.claim(state, notes, COMBINED, step, layer, microbatch, token, 0):
                    own.copy_words(exhibits + COMBINED * EXHIBIT, summed, H2)
                    if SHRINKS:
                        own.copy_words(exhibits + COMBINED * EXHIBIT + H2, mask, R)
                    own.announce(state, COMBINED)

    is_last, _sums = own.add_to_tally(state, tl.zeros([], tl.int64))
    if is_last:
        own.close(state, ring, progress, count, step, after, -1, checked_batches, RING)

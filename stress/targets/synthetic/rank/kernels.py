# mypy: ignore-errors
"""The kernels of a round: `prepare`, `experts` and `verify`, and the kernels of lone markers.

Nothing here is read back by the host. The step comes from the device's own state, so a captured
graph makes fresh rows, and writes true markers, at every replay. Floats are passed as their bits.

A round's kernels also write the markers `before` and `after` them, so a round needs no other
launch. Program 0 writes both as the kernel starts. Only `experts` has a span of its own, and so
leaves those `after` to the program that ends last.

Shapes: H2 pairs in a row, K top-k, L local experts, E experts, R ranks, T this rank's tokens, and
MAX_T the most that any rank has. Received rows come in G groups of N: one for each expert, or a
single one. KP is K, GP is G, and SP the words of scales, each rounded up to a power of 2.
FP8 is 0 for BF16, and else the scales in a word: 1 float32, or 4 of UE8M0.
"""

import triton
import triton.language as tl

from stress.targets.synthetic.rank import kernel_arrivals as arrivals
from stress.targets.synthetic.rank import kernel_parts as parts
from stress.targets.synthetic.rank import kernel_rows as rows
from stress.targets.synthetic.rank import kernel_state as own
from stress.targets.synthetic.rank import mismatches

RECEIVED, LOST, SENT, EXPERT_OUTPUT, COMBINED, COUNT = (
    tl.constexpr(int(check)) for check in mismatches.Check
)
# Values that change from call to call, or from rank to rank, must not each cost a compilation.
_VARYING = ["before", "after", "layer", "microbatch", "rank"]


@triton.jit(do_not_specialize=["position", "value"])
def mark_stage(state, ring, progress, position: tl.int64, value: tl.int64, RING: tl.constexpr):
    count = tl.load(state + own.MARKERS)
    own.write_records(ring, count, 1, position, value, RING)
    tl.store(state + own.MARKERS, count + 1)
    if position & own.POINT_MASK == 0:
        tl.store(state + own.STEP, position)
        tl.store(progress, position | tl.load(state + own.MISMATCHES))


@triton.jit(do_not_specialize=["offset", "value"])
def mark_now(state, ring, offset: tl.int64, value: tl.int64, RING: tl.constexpr):
    """`offset` is a layer and a point within the current step."""
    count = tl.load(state + own.MARKERS)
    position = tl.load(state + own.STEP) + offset
    own.write_records(ring, count, 1, position, value, RING)
    tl.store(state + own.MARKERS, count + 1)


@triton.jit(do_not_specialize=["after", "checked_batches"])
def mark(state, ring, progress, after: tl.int64, checked_batches, RING: tl.constexpr):
    """For markers that have no kernel of the round next to them, and to publish the progress."""
    step = tl.load(state + own.STEP)
    own.mark_around(state, ring, progress, step, 0, after, checked_batches, True, RING)


@triton.jit
def read_clock(out):
    tl.store(out, own.now_ns())


@triton.jit(do_not_specialize=_VARYING)
def prepare(
    state, ring, progress, before: tl.int64, after: tl.int64,
    plan, pool, table, x, scales, topk_idx, topk_weights, layer, microbatch, rank,
    RING: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr, KP: tl.constexpr, E: tl.constexpr,
    H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr, FP8: tl.constexpr, CASTS: tl.constexpr,
):  # fmt: skip
    """Each program after the first makes a token."""
    step, token = tl.load(state + own.STEP), tl.program_id(0) - 1
    if token < 0:
        own.mark_around(state, ring, progress, step, before, after, -1, True, RING)
        tl.store(state + own.ROUND_STEP, step)
    else:
        round_id, start, shift = parts.this_round(step, plan, layer, microbatch)
        rows.sent_row(
            x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
            POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, True,
        )  # fmt: skip


@triton.jit(do_not_specialize=[*_VARYING, "N", "counters", "by_expert", "by_row", "by_block"])
def experts(
    state, ring, progress, before: tl.int64, after: tl.int64,
    plan, pool, table, gains, notes, exhibits, tokens, mask, seen, peer_rows,
    x, scales, topk_idx, topk_weights, counts, totals, out, checksums,
    layer, microbatch, rank, N, counters, by_expert, by_row, by_block,
    RING: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr,
    KP: tl.constexpr, E: tl.constexpr, L: tl.constexpr, R: tl.constexpr, MAX_T: tl.constexpr,
    G: tl.constexpr, GP: tl.constexpr, H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr,
    FP8: tl.constexpr, BY_EXPERT: tl.constexpr, SHRINKS: tl.constexpr, EXHIBIT: tl.constexpr,
    COUNTED: tl.constexpr, CHECKED: tl.constexpr, SORTED: tl.constexpr, TOTALS: tl.constexpr,
):  # fmt: skip
    """Checks each received row and makes its expert output, reading it once for both.

    After program 0, `counters` programs add the rows that are due to a balance. The rest share
    the rows that came, and subtract them. If the balance ends above 0, the last program finds why.
    TOTALS is L if the library reports `totals`, and else 0. Each of the first TOTALS counters
    checks one expert's count instead, and adds 1 if it is wrong. So does program 0 if a group's
    count cannot be true. `by_*` are the scales' strides.
    """
    step, count = tl.load(state + own.ROUND_STEP), tl.load(state + own.MARKERS)
    ends = arrivals.group_ends(counts, N, G, GP, COUNTED)
    round_id, start, shift = parts.this_round(step, plan, layer, microbatch)
    blocks: tl.constexpr = R * ((MAX_T + arrivals.TOKENS_AT_ONCE - 1) // arrivals.TOKENS_AT_ONCE)
    program = tl.program_id(0) - 1
    good_rows, balance = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    if program >= counters:
        for number in range(program - counters, tl.max(ends), tl.num_programs(0) - 1 - counters):
            expert, row = arrivals.group_and_row(ends, number)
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
                    own.announce(state, progress, RECEIVED, step)
    elif program >= TOTALS:
        for block in range(program - TOTALS, blocks, counters - TOTALS):
            _sender, _token, _local, here = arrivals.due_here(
                pool, tokens, mask, start, shift, rank, block, MAX_T, POOL, K, KP, E, L, SHRINKS
            )
            balance += tl.sum(here.to(tl.int32) if BY_EXPERT else tl.max(here.to(tl.int32), axis=1))
    elif program < 0:
        own.write_markers(ring, count, step, before, -1, RING)
        if CHECKED and COUNTED:
            balance += (arrivals.first_impossible_count(counts, N, G, GP) < G).to(tl.int64)
    elif TOTALS:
        reported, delivered = arrivals.counts_of(program, totals, topk_idx, tl.max(ends) * K)
        balance += (reported != delivered).to(tl.int64)

    sums = (good_rows << own.ROWS_SHIFT) + (balance << own.BALANCE_SHIFT)
    is_last, sums = own.add_to_tally(state, sums)
    if is_last:
        counted = tl.full([], -1, tl.int64)
        if CHECKED:
            counted = sums >> own.ROWS_SHIFT & own.ROWS_MASK
            if sums >> own.BALANCE_SHIFT > 0:
                arrivals.find_lost_row(
                    state, progress, notes, pool, tokens, mask, seen, step, round_id, start, shift,
                    layer, microbatch, rank, blocks, MAX_T, POOL, K, KP, E, L, BY_EXPERT, SHRINKS,
                )  # fmt: skip
                arrivals.find_wrong_count(
                    state, progress, notes, exhibits + COUNT * EXHIBIT, counts, totals, topk_idx,
                    tl.max(ends) * K, step, layer, microbatch, N, G, GP, BY_EXPERT, COUNTED, TOTALS,
                )  # fmt: skip
        tl.store(state + own.ROWS, counted)
        count = own.write_markers(ring, count + own.size_of(before), step, after, counted, RING)
        tl.store(state + own.MARKERS, count)


@triton.jit(do_not_specialize=[*_VARYING, "checked_batches", "T", "N"])
def verify(
    state, ring, progress, before: tl.int64, after: tl.int64, checked_batches,
    plan, pool, table, gains, notes, exhibits, mask,
    x, scales, topk_idx, topk_weights, counts, out, checksums, combined,
    layer, microbatch, rank, T, N,
    RING: tl.constexpr, POOL: tl.constexpr, K: tl.constexpr,
    KP: tl.constexpr, E: tl.constexpr, L: tl.constexpr, R: tl.constexpr, G: tl.constexpr,
    GP: tl.constexpr, H2: tl.constexpr, BLOCK: tl.constexpr, SP: tl.constexpr, FP8: tl.constexpr,
    CASTS: tl.constexpr, SHRINKS: tl.constexpr, EXHIBIT: tl.constexpr, COUNTED: tl.constexpr,
):  # fmt: skip
    """After program 0: T combined tokens, T tokens as they were sent, then the expert outputs."""
    step, program = tl.load(state + own.ROUND_STEP), tl.program_id(0) - 1
    if program < 0:
        # A later launch tells the host of the step's end, when its checks are sure to be over.
        own.mark_around(state, ring, progress, step, before, after, checked_batches, False, RING)
    elif program < T:
        round_id, start, shift = parts.this_round(step, plan, layer, microbatch)
        summed = combined + program.to(tl.int64) * H2
        if rows.combined_is_wrong(
            summed, table, pool, gains, mask, round_id, start, shift, parts.token_id(rank, program),
            POOL, K, KP, E, L, H2, BLOCK, FP8, SHRINKS,
        ):  # fmt: skip
            if own.claim(state, notes, COMBINED, step, layer, microbatch, program, 0):
                own.copy_words(exhibits + COMBINED * EXHIBIT, summed, H2)
                if SHRINKS:
                    own.copy_words(exhibits + COMBINED * EXHIBIT + H2, mask, R)
                own.announce(state, progress, COMBINED, step)
    elif program < 2 * T:
        round_id, start, shift = parts.this_round(step, plan, layer, microbatch)
        token = program - T
        if rows.sent_row(
            x, scales, topk_idx, topk_weights, table, pool, round_id, start, shift, rank, token,
            POOL, K, KP, E, H2, BLOCK, SP, FP8, CASTS, False,
        ):  # fmt: skip
            if own.claim(state, notes, SENT, step, layer, microbatch, token, 0):
                own.copy_words(exhibits + SENT * EXHIBIT, x + token.to(tl.int64) * H2, H2)
                if FP8 and not CASTS:
                    its_scales = scales + token * (H2 // 64 // FP8)
                    own.copy_words(exhibits + SENT * EXHIBIT + H2, its_scales, H2 // 64 // FP8)
                own.announce(state, progress, SENT, step)
    else:
        ends = arrivals.group_ends(counts, N, G, GP, COUNTED)
        for number in range(program - 2 * T, tl.max(ends), tl.num_programs(0) - 1 - 2 * T):
            expert, row = arrivals.group_and_row(ends, number)
            index = expert.to(tl.int64) * N + row
            if rows.output_changed(out + index * H2, checksums + index, H2, BLOCK):
                if own.claim(state, notes, EXPERT_OUTPUT, step, layer, microbatch, row, expert):
                    own.announce(state, progress, EXPERT_OUTPUT, step)

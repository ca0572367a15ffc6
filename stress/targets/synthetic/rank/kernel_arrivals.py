# mypy: ignore-errors
"""Device code that counts rows: those that came, those that were due, and the library's own counts.

The shapes have the names that `kernels.py` gives them.
"""

import triton
import triton.language as tl

from stress.targets.synthetic.rank import kernel_parts as parts
from stress.targets.synthetic.rank import kernel_state as own
from stress.targets.synthetic.rank import mismatches

LOST = tl.constexpr(int(mismatches.Check.LOST))
COUNT = tl.constexpr(int(mismatches.Check.COUNT))
ON_ARRIVAL = tl.constexpr(mismatches.ON_ARRIVAL)
ROW_OR_COUNT = tl.constexpr(mismatches.ON_ARRIVAL | 1 << mismatches.Check.COUNT)
TOKENS_AT_ONCE, CHOICES_AT_ONCE = tl.constexpr(128), tl.constexpr(1024)


@triton.jit
def group_ends(counts, N, G, GP, COUNTED):
    """The valid rows are numbered through all groups. This gives the number after each group."""
    groups = tl.arange(0, GP)
    if COUNTED:
        sizes = tl.load(counts + groups, mask=groups < G, other=0)
        return tl.cumsum(tl.minimum(tl.maximum(sizes, 0), N).to(tl.int32), 0)
    else:
        return tl.minimum(groups + 1, G) * N


@triton.jit
def first_impossible_count(counts, N, G, GP):
    """The first group whose count is below 0 or above its N rows. G if there is none."""
    groups = tl.arange(0, GP)
    sizes = tl.load(counts + groups, mask=groups < G, other=0)
    return tl.min(tl.where((sizes < 0) | (sizes > N), groups, G))


@triton.jit
def group_and_row(ends, number):
    earlier = ends <= number
    return tl.sum(earlier.to(tl.int32)), number - tl.max(tl.where(earlier, ends, 0))


@triton.jit
def due_here(pool, tokens, mask, start, shift, rank, block, MAX_T, POOL, K, KP, E, L, SHRINKS):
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


@triton.jit
def counts_of(expert, totals, topk_idx, choices):
    """A local expert's count as reported, and as found in the first `choices` of `topk_idx`."""
    reported = tl.load(totals + expert) - tl.load(totals + expert - 1, mask=expert > 0, other=0)
    hits = tl.zeros([CHOICES_AT_ONCE], tl.int32)
    for first in range(0, choices, CHOICES_AT_ONCE):
        index = first + tl.arange(0, CHOICES_AT_ONCE)
        hits += (tl.load(topk_idx + index, mask=index < choices, other=-1) == expert).to(tl.int32)
    return reported, tl.sum(hits)


@triton.jit
def find_lost_row(
    state, progress, notes, pool, tokens, mask, seen, step, round_id, start, shift,
    layer, microbatch, rank, blocks, MAX_T, POOL, K, KP, E, L, BY_EXPERT, SHRINKS,
):  # fmt: skip
    """Unless a bad row has already been claimed, this claims one that was due and never came."""
    if tl.atomic_or(state + own.CLAIMED, 0) & ON_ARRIVAL == 0:
        for block in range(blocks):
            sender, token, local, here = due_here(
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
                    own.announce(state, progress, LOST, step)


@triton.jit
def find_wrong_count(
    state, progress, notes, exhibit, counts, totals, topk_idx, choices, step, layer, microbatch,
    N, G, GP, BY_EXPERT, COUNTED, TOTALS,
):  # fmt: skip
    """Claims the first count that is wrong, unless a row has been claimed."""
    if tl.atomic_or(state + own.CLAIMED, 0) & ROW_OR_COUNT == 0:
        if COUNTED:
            group = first_impossible_count(counts, N, G, GP)
            if group < G:
                size = tl.load(counts + group)
                _claim_count(
                    state, progress, notes, exhibit, step, layer, microbatch,
                    group if BY_EXPERT else -1, size, tl.minimum(tl.maximum(size, 0), N),
                )  # fmt: skip
        if TOTALS:
            for expert in range(TOTALS):
                reported, came = counts_of(tl.cast(expert, tl.int32), totals, topk_idx, choices)
                if reported != came:
                    _claim_count(
                        state, progress, notes, exhibit, step, layer, microbatch,
                        expert, reported, came,
                    )  # fmt: skip


@triton.jit
def _claim_count(state, progress, notes, exhibit, step, layer, microbatch, expert, reported, came):
    """The reported count may need 64 bits, so it takes the row's place in the note."""
    if own.claim(state, notes, COUNT, step, layer, microbatch, reported, expert):
        tl.store(exhibit, came.to(tl.int32))
        own.announce(state, progress, COUNT, step)

# mypy: ignore-errors
"""A rank's state on its GPU, and how kernels tell the host of it: markers and mismatches."""

from collections.abc import Sequence

import triton
import triton.language as tl

from stress.markers import position as at
from stress.markers import ring
from stress.markers.clock_kernel import now_ns

# The words of the state. `prepare` copies STEP to ROUND_STEP, which the rest of the round reads,
# so that one program can end the step while others still check it. A check's bit is set in CLAIMED
# at its first mismatch, and in MISMATCHES once the host can read the exhibit. ROWS is what the last
# `experts` counted, or -1.
STEP, ROUND_STEP, MARKERS, CLAIMED, MISMATCHES, CHECKED, ROWS, TALLY = map(tl.constexpr, range(8))
STATE_WORDS = 8
# The words of an exhibit's note.
NOTE_POSITION, NOTE_MICROBATCH, NOTE_ROW, NOTE_EXPERT = map(tl.constexpr, range(4))
NOTE_WORDS = tl.constexpr(4)
# TALLY holds three counts, so that a program adds to all with one atomic: the programs that have
# ended, the good rows, and the rows that are due less those that came.
ROWS_SHIFT, BALANCE_SHIFT = tl.constexpr(16), tl.constexpr(40)
ROWS_MASK = tl.constexpr(2**24 - 1)

# The most markers that a launch writes before it, or after it.
GROUP_MARKERS = tl.constexpr(8)

FIRST_STEP = tl.constexpr(at.pack(at.Stage.STEPS))
POINT_MASK = tl.constexpr(at.POINT_MASK)
_PROGRAMS_MASK = tl.constexpr(2**16 - 1)
_LAYER_SHIFT = tl.constexpr(at.LAYER_SHIFT)
_ONE_STEP = tl.constexpr(1 << at.STEP_SHIFT)
_WORDS = tl.constexpr(ring.WORDS)
_POSITION, _VALUE, _SEAL = map(tl.constexpr, (ring.POSITION, ring.VALUE, ring.SEAL))
_SEAL_FACTOR = tl.constexpr(ring.SEAL_FACTOR)
_EXPERTS_EXIT = tl.constexpr(int(at.Point.EXPERTS_EXIT))
_EXPERTS_EXIT_B = tl.constexpr(int(at.Point.EXPERTS_EXIT_B))


@triton.jit
def _records():
    """The record that each word of a group belongs to."""
    return tl.arange(0, GROUP_MARKERS * _WORDS) // _WORDS


@triton.jit
def write_records(ring, count, size, positions, values, RING: tl.constexpr):
    """Writes `size` records from number `count` on.

    A kernel cannot end until its stores reach the host, so all the words go in a single store.
    """
    words, time = tl.arange(0, GROUP_MARKERS * _WORDS), now_ns()
    seals = count + _records() + 1 + (positions + time + values) * _SEAL_FACTOR
    fields = tl.where(words % _WORDS == _POSITION, positions, time)
    fields = tl.where(words % _WORDS == _VALUE, values, fields)
    fields = tl.where(words % _WORDS == _SEAL, seals, fields)
    first = (count % RING).to(tl.int32) * _WORDS
    tl.store(ring + (first + words) % (RING * _WORDS), fields, mask=_records() < size)


def pack_markers(layer: int, points: Sequence[int]) -> int:
    """A group of markers as one argument: its layer, its size, and five bits for each point."""
    listed = sum(point << 5 * place for place, point in enumerate(points))
    return layer << 48 | len(points) << 40 | listed


@triton.jit
def size_of(markers):
    return tl.cast(markers, tl.int64) >> 40 & 0xFF


@triton.jit
def write_markers(ring, count, step, markers, rows, RING: tl.constexpr):
    """Writes a group from `pack_markers`, and gives the count of records after it."""
    markers = tl.cast(markers, tl.int64)
    points = markers >> 5 * _records() & 31
    positions = step + (markers >> 48 << _LAYER_SHIFT) + points
    values = tl.where((points == _EXPERTS_EXIT) | (points == _EXPERTS_EXIT_B), rows, -1)
    write_records(ring, count, size_of(markers), positions, values.to(tl.int64), RING)
    return count + size_of(markers)


@triton.jit
def mark_around(
    state, ring, progress, step, before, after, checked_batches, PUBLISH: tl.constexpr,
    RING: tl.constexpr,
):  # fmt: skip
    """All the bookkeeping of a launch in which one program writes every marker.

    Unless `checked_batches` is -1, it ends the step. With PUBLISH, it tells the host the progress.
    Every load comes before the first store, so that they are waited for together.
    """
    count, rows = tl.load(state + MARKERS), tl.load(state + ROWS)
    checked, mismatches = tl.load(state + CHECKED), tl.load(state + MISMATCHES)
    tl.debug_barrier()
    count = write_markers(ring, count, step, before, rows, RING)
    tl.store(state + MARKERS, write_markers(ring, count, step, after, rows, RING))
    if checked_batches >= 0:
        checked += tl.where(step >= FIRST_STEP, checked_batches, 0)
        step += _ONE_STEP
        tl.store(state + CHECKED, checked)
        tl.store(state + STEP, step)
    if PUBLISH:
        tl.store(progress + 1, checked)
        tl.store(progress, step | mismatches)


@triton.jit
def add_to_tally(state, counts):
    """Called once by each program, as it ends. Returns whether it is the last, and the sums."""
    tl.debug_barrier()
    tally = tl.atomic_add(state + TALLY, counts + 1, sem="relaxed") + counts + 1
    is_last = tally & _PROGRAMS_MASK == tl.num_programs(0)
    if is_last:
        tl.store(state + TALLY, 0)
    return is_last, tally


@triton.jit
def claim(state, notes, CHECK: tl.constexpr, step, layer, microbatch, row, expert):
    """True for the first mismatch of a check. The caller then copies the row out and announces."""
    bit = tl.full([], 1, tl.int64) << CHECK
    first = tl.atomic_or(state + CLAIMED, bit) & bit == 0
    if first:
        note = notes + CHECK * NOTE_WORDS
        tl.store(note + NOTE_POSITION, step + (layer.to(tl.int64) << _LAYER_SHIFT))
        tl.store(note + NOTE_MICROBATCH, microbatch.to(tl.int64))
        tl.store(note + NOTE_ROW, tl.cast(row, tl.int64))
        tl.store(note + NOTE_EXPERT, tl.cast(expert, tl.int64))
    return first


@triton.jit
def announce(state, progress, CHECK: tl.constexpr, step):
    """Tells the host at once, since the next call may hang. The exhibit gets there first."""
    bit = tl.full([], 1, tl.int64) << CHECK
    tl.debug_barrier()
    earlier = tl.atomic_or(state + MISMATCHES, bit, sem="acq_rel", scope="sys")
    tl.store(progress, step | earlier | bit)


@triton.jit
def copy_words(target, source, COUNT: tl.constexpr, stride=1):
    """Each as an int32. It runs once in a run, so it is written to need few registers."""
    for start in range(0, COUNT, 256):
        index = start + tl.arange(0, 256)
        words = tl.load(source + index * stride, mask=index < COUNT)
        tl.store(target + index, words.to(tl.int32), mask=index < COUNT)

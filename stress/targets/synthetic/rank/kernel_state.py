# mypy: ignore-errors
"""A rank's state on its GPU, and how kernels tell the host of it: markers and mismatches."""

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

FIRST_STEP = tl.constexpr(at.pack(at.Stage.STEPS))
POINT_MASK = tl.constexpr(at.POINT_MASK)
_PROGRAMS_MASK = tl.constexpr(2**16 - 1)
_LAYER_SHIFT = tl.constexpr(at.LAYER_SHIFT)
_ONE_STEP = tl.constexpr(1 << at.STEP_SHIFT)
_SEAL_FACTOR = tl.constexpr(ring.SEAL_FACTOR)
_EXPERTS_EXIT = tl.constexpr(int(at.Point.EXPERTS_EXIT))
_EXPERTS_EXIT_B = tl.constexpr(int(at.Point.EXPERTS_EXIT_B))


@triton.jit
def write_marker(ring, count, position, time, value, RING: tl.constexpr):
    """Scalar stores all come from one thread, so the seal is of the time that was stored."""
    record = ring + count % RING * 4
    tl.store(record, position)
    tl.store(record + 1, time)
    tl.store(record + 2, value)
    tl.store(record + 3, count + 1 + (position + time + value) * _SEAL_FACTOR)


@triton.jit
def write_markers(ring, count, step, markers, rows, RING: tl.constexpr):
    """Writes a group of markers from record `count` on.

    `markers` is a layer and a bit for each point, as `pack_markers` joins them.
    """
    markers = markers.to(tl.int64)
    position = step + (markers >> 48 << _LAYER_SHIFT)
    points, time = markers & (2**40 - 1), now_ns()
    while points != 0:
        # The lowest bit's place is the exponent that it has as a float.
        point = ((points & -points).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        counts_rows = (point == _EXPERTS_EXIT) | (point == _EXPERTS_EXIT_B)
        value = tl.where(counts_rows, rows, -1).to(tl.int64)
        write_marker(ring, count, position + point, time, value, RING)
        count += 1
        points &= points - 1


@triton.jit
def size_of(markers):
    return markers.to(tl.int64) >> 40 & 0xFF


def pack_markers(layer: int, points: int) -> int:
    """A group of markers as one argument: its layer, its size, and a bit for each point."""
    return layer << 48 | points.bit_count() << 40 | points


@triton.jit
def append_markers(state, ring, step, before, after, RING: tl.constexpr):
    """For a launch in which this one program writes all the markers."""
    count, rows = tl.load(state + MARKERS), tl.load(state + ROWS)
    write_markers(ring, count, step, before, rows, RING)
    count += size_of(before)
    write_markers(ring, count, step, after, rows, RING)
    tl.store(state + MARKERS, count + size_of(after))


@triton.jit
def end_step(state, step, checked_batches):
    """The host learns of it from a later `publish`, when the step's checks are sure to be over."""
    checked = tl.load(state + CHECKED) + tl.where(step >= FIRST_STEP, checked_batches, 0)
    tl.store(state + CHECKED, checked)
    tl.store(state + STEP, step + _ONE_STEP)


@triton.jit
def publish(state, progress):
    checked = tl.load(state + CHECKED)
    word = tl.load(state + STEP) | tl.load(state + MISMATCHES)
    tl.store(progress + 1, checked)
    tl.store(progress, word)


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

"""The memory that one rank shares with its agent. It has no name, so it cannot be left behind."""

import mmap
import os
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from stress.markers import ring

HOST_RING_RECORDS = 2**15
DEVICE_RING_RECORDS = 2**17
MAX_FAULTS = 1000
_SLOTS = 32


class Slot(IntEnum):
    # Written by the agent: the rank starts no step from this one on...
    LIMIT = 0
    # ...and is done when it comes to this one.
    END = 1
    # Written by the rank.
    STARTED_STEPS = 2
    # The step, plus 1, before which the rank stands idle because of LIMIT.
    HELD = 3
    # Steps that have ended and whose mismatches, if any, have been reported.
    VERIFIED_STEPS = 4
    REPORTED_MISMATCHES = 5
    DEVICE_CLOCK_OFFSET_NS = 6
    # Written by the stream on a GPU: the position at which the next step begins,
    NEXT_STEP = 8
    # the batches of the steps that went through all checks, and a bit for each failed check.
    CHECKED_BATCHES = 9
    MISMATCHES = 10


class FaultEvent(IntEnum):
    ARMED = 0
    FIRED = 1
    UNDONE = 2


# Each has one entry per peer rank, and only ever counts up unless it is a flag.
PEER_COUNTERS = (
    "rows",  # received from the peer in dispatch, and checked
    "masked",  # a flag: the library has given up on the peer
    "dispatch_wait_cycles",
    "combine_wait_cycles",
    "sent",  # messages, where the route can count them
    "received",
    "awaited",  # a flag: the route is blocked on the peer right now
)


class Board:
    def __init__(self, fd: int, ranks: int) -> None:
        self.fd = fd
        self.words: NDArray[np.int64] = np.frombuffer(mmap.mmap(fd, 0), np.int64)
        slots, faults, peers, host, device, _ = np.split(self.words, np.cumsum(_sizes(ranks)))
        # A memoryview reads and writes single words several times faster than an array.
        self.slots = slots.data.cast("B").cast("q")
        # When each event of each fault happened, on the monotonic clock; 1 if a GPU wrote it.
        self.faults = faults.reshape(MAX_FAULTS, -1)
        counters = peers.reshape(len(PEER_COUNTERS), -1)[:, :ranks]
        self.peers = dict(zip(PEER_COUNTERS, counters, strict=True))
        self.host_ring = host.reshape(-1, ring.WORDS)
        self.device_ring = device.reshape(-1, ring.WORDS)

    @classmethod
    def create(cls, ranks: int) -> "Board":
        fd = os.memfd_create("epstress-board")
        size = 8 * sum(_sizes(ranks))
        os.ftruncate(fd, size + -size % mmap.PAGESIZE)
        return cls(fd, ranks)


def _sizes(ranks: int) -> list[int]:
    """In words, each a multiple of a record, so that no record straddles a cache line."""
    padded_ranks = ranks + -ranks % ring.WORDS
    return [
        _SLOTS,
        MAX_FAULTS * ring.WORDS,
        len(PEER_COUNTERS) * padded_ranks,
        HOST_RING_RECORDS * ring.WORDS,
        DEVICE_RING_RECORDS * ring.WORDS,
    ]

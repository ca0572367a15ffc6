"""The memory that one rank shares with its agent. It has no name, so it cannot be left behind."""

import mmap
import os
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from stress.markers import ring
from stress.memfd import memfd_create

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
    # The index, plus 1, of the cluster fault for which it waits.
    GATE = 4
    # A bit for each failed check that it has described.
    REPORTED_MISMATCHES = 5
    DEVICE_CLOCK_OFFSET_NS = 6
    GPU_BYTES = 7
    # Written by the stream on a GPU. The position of the step that it is in or comes to next,
    # with a bit for each failed check in place of the point: one word, so they never disagree.
    PROGRESS = 8
    # The batches of the steps that went through every check.
    CHECKED_BATCHES = 9
    # 1 from the start of a round's side traffic to its end. On a GPU the streams write it.
    SIDE_TRAFFIC_OPEN = 20
    # How often the rank has switched its expert map.
    MAP_SWITCHES = 21
    # How many experts' weights those switches have brought it from other ranks.
    EXPERTS_RECEIVED = 22


class FaultEvent(IntEnum):
    ARMED = 0
    FIRED = 1
    UNDONE = 2
    # Written by the agent: a cluster fault is in force, so the ranks that wait for it go on.
    RELEASED = 3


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
        self.slot_words = slots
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
        fd = memfd_create("epstress-board")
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

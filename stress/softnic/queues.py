"""The NIC's record of each queue pair, and where a rank's queue pairs lie in GPU memory."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

# Every process reserves this much address space for each rank's heap, and maps only what is used.
# NCCL needs a multiple of 4 GiB, and DeepEP's buffers stay under 32 GiB.
HEAP_STRIDE = 2**36
UNLIMITED = 2**62
SLOT_BYTES = 64


class RequestKind(IntEnum):
    WRITE = 0
    ATOMIC = 1


class Treatment(IntEnum):
    DELIVER = 0
    DROP = 1
    CORRUPT = 2


class Flaw(IntEnum):
    """Why a request cannot be carried out. Its queue pair then stops for good."""

    NONE = 0
    NOT_IMPLEMENTED = 1
    UNKNOWN_OPCODE = 2
    WRONG_SIZE = 3
    WRONG_INDEX = 4
    WRONG_QUEUE = 5
    WRONG_KEY = 6
    MISALIGNED = 7
    LOCAL_OUT_OF_BOUNDS = 8
    REMOTE_OUT_OF_BOUNDS = 9
    RING_OVERRUN = 10


_WORD, _FOR_EACH_OPERATION = np.dtype(np.int64), np.dtype((np.int64, len(RequestKind)))
# `Queue` in native/engine.h has the same fields in the same order.
QUEUE = np.dtype(
    [
        # Addresses in the NIC's process.
        ("ring", _WORD),
        ("doorbell", _WORD),
        ("completions", _WORD),
        ("local_heap", _WORD),
        ("remote_heap", _WORD),
        # The slots in the ring, and whether there are as many completions or only one.
        ("depth", _WORD),
        ("has_completion_ring", _WORD),
        # What each request must carry.
        ("number", _WORD),
        ("remote_key", _WORD),
        # The address by which the sender's requests name the first byte of its heap.
        ("local_origin", _WORD),
        ("local_bytes", _WORD),
        ("remote_bytes", _WORD),
        # The orders for one pass: how many requests may go, and what is done to them.
        ("allowance", _FOR_EACH_OPERATION),
        ("treatment", _FOR_EACH_OPERATION),
        ("flipped_bit", _FOR_EACH_OPERATION),
        # In slots.
        ("posted", _WORD),
        ("done", _WORD),
        # 1 if the last pass ended at a request for which no allowance was left.
        ("stopped_at", _FOR_EACH_OPERATION),
        # In requests, in bytes, and as checksums of the requests that arrived.
        ("sent", _FOR_EACH_OPERATION),
        ("received", _WORD),
        ("sent_bytes", _WORD),
        ("received_bytes", _WORD),
        ("sent_sum", _WORD),
        ("received_sum", _WORD),
        ("flaw", _WORD),
        ("flawed_opcode", _WORD),
        ("flawed_address", _WORD),
        ("flawed_bytes", _WORD),
    ]
)
Records = NDArray[np.void]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class QueueLayout:
    """One rank's queue pairs. Pair `id` to `peers[p]` has the number `p * per_peer + id`."""

    peers: list[int]
    per_peer: int
    depth: int
    has_completion_ring: bool
    local_origin: int

    @property
    def count(self) -> int:
        return len(self.peers) * self.per_peer

    @property
    def size_bytes(self) -> int:
        return self.completions_at + self.count * self._completions * SLOT_BYTES

    @property
    def completions_at(self) -> int:
        """They come last, and start with every bit set."""
        return self.count * (1 + self.depth) * SLOT_BYTES

    def addresses(self, start: int) -> dict[str, NDArray[np.int64]]:
        """Of each pair's parts, in the order of `QueueMemory` in native/port.h."""
        numbers = np.arange(self.count, dtype=np.int64)
        doorbells = start + numbers * SLOT_BYTES
        return {
            "ring": start + (self.count + numbers * self.depth) * SLOT_BYTES,
            "doorbell": doorbells,
            # A real NIC is woken by a write here. This one looks at every doorbell anyway.
            "doorbell_register": doorbells + SLOT_BYTES // 2,
            "completions": start + self.completions_at + numbers * self._completions * SLOT_BYTES,
        }

    @property
    def _completions(self) -> int:
        return self.depth if self.has_completion_ring else 1


class Queues:
    """Every queue pair of a run: its record, its two ranks, and its id among those to one peer."""

    def __init__(
        self, records: Records, layouts: list[QueueLayout], starts: list[int], heaps: int
    ) -> None:
        """`layouts` and the `starts` of their memory are by rank. `records` are all zero."""
        self.records = records
        self.source = np.repeat(np.arange(len(layouts)), [one.count for one in layouts])
        self.target = np.concatenate([np.repeat(one.peers, one.per_peer) for one in layouts])
        self.qp = np.concatenate([np.arange(one.count) % one.per_peer for one in layouts])
        for rank, (layout, start) in enumerate(zip(layouts, starts, strict=True)):
            own, addresses = self.source == rank, layout.addresses(start)
            for name in ("ring", "doorbell", "completions"):
                records[name][own] = addresses[name]
            for name in ("depth", "has_completion_ring", "local_origin"):
                records[name][own] = getattr(layout, name)
            records["number"][own] = np.arange(layout.count)
        records["remote_key"] = self.target + 1
        records["local_heap"] = heaps + self.source * HEAP_STRIDE
        records["remote_heap"] = heaps + self.target * HEAP_STRIDE

    def __len__(self) -> int:
        return len(self.records)

    @property
    def waiting(self) -> Mask:
        """Those on which the last pass left a request."""
        waiting: Mask = self.records["posted"] != self.records["done"]
        return waiting

    def set_heap_sizes(self, sizes_bytes: list[int]) -> None:
        self.records["local_bytes"] = np.take(sizes_bytes, self.source)
        self.records["remote_bytes"] = np.take(sizes_bytes, self.target)

    def between(self, from_rank: int | None, to_rank: int | None) -> Mask:
        """None stands for any rank."""
        chosen = np.ones(len(self), np.bool_)
        for rank, ends in ((from_rank, self.source), (to_rank, self.target)):
            if rank is not None:
                chosen &= ends == rank
        return chosen

"""A ring of markers with one writer and one reader, and no lock.

A record is four 64-bit words: position, time, value and a seal. The seal mixes the record's
sequence number with the other three, so a reader can tell a whole record from a torn or an
overwritten one, also when the writer is a GPU that orders none of its stores.
"""

import struct

import numpy as np
from numpy.typing import NDArray

WORDS = 4
RECORD_BYTES = 8 * WORDS
POSITION, TIME, VALUE, SEAL = range(WORDS)
SEAL_FACTOR = 0x2545F4914F6CDD1D
_RECORD = struct.Struct("<qqqQ")
_FIRST_READ = 256


class RingWriter:
    def __init__(self, words: NDArray[np.int64]) -> None:
        self._memory = words.reshape(-1).data.cast("B")
        self._capacity = len(words)
        self._written = 0

    def write(self, position: int, time_ns: int, value: int) -> None:
        offset = self._written % self._capacity * RECORD_BYTES
        self._written += 1
        seal = (self._written + (position + time_ns + value) * SEAL_FACTOR) % 2**64
        _RECORD.pack_into(self._memory, offset, position, time_ns, value, seal)


class RingReader:
    def __init__(self, words: NDArray[np.int64]) -> None:
        self._words = words
        self._read = 0
        self.overruns = 0

    def drain(self) -> NDArray[np.int64]:
        """The unread records as [n, 3]. After an overrun, they start at the oldest one left."""
        if self._was_overwritten():
            self._skip_to_oldest()
        chunks, size = [], _FIRST_READ
        capacity, limit = len(self._words), self._read + len(self._words)
        while self._read < limit:
            start = self._read % capacity
            chunk = self._words[start : start + size].copy()
            whole = _numbers(chunk) == self._read + 1 + np.arange(len(chunk))
            count = len(chunk) if whole.all() else int(whole.argmin())
            chunks.append(chunk[:count, :SEAL])
            self._read += count
            if count < len(chunk):
                break
            size *= 4
        return np.concatenate(chunks)

    def _was_overwritten(self) -> bool:
        slot = self._read % len(self._words)
        ahead = int(_numbers(self._words[slot : slot + 1].copy())[0]) - (self._read + 1)
        return 0 < ahead < 2**48 and ahead % len(self._words) == 0

    def _skip_to_oldest(self) -> None:
        capacity = len(self._words)
        numbers = _numbers(self._words.copy())
        whole = ((numbers - 1) % capacity == np.arange(capacity)) & (numbers < self._read + 2**48)
        # The writer goes on, so the very oldest would be overwritten before they were read.
        resume = int(numbers[whole].max()) - capacity // 2
        self.overruns += resume - self._read
        self._read = resume


def _numbers(records: NDArray[np.int64]) -> NDArray[np.int64]:
    """Sequence numbers, from 1. That of a torn record is noise."""
    mixed = records[:, POSITION] + records[:, TIME] + records[:, VALUE]
    numbers: NDArray[np.int64] = records[:, SEAL] - mixed * SEAL_FACTOR
    return numbers

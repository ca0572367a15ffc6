"""The work that a rank's own requests give it in a step, packed into the value of one marker."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_BITS = 10
# Each part is kept as a logarithm, to within 2%, and up to 2**51.
_STEPS_PER_DOUBLING = 20


class Load(NamedTuple):
    """Each part has its own price, which differs from host to host. So they are never added up."""

    # With padding.
    tokens: int = 0
    # Requests that prefill, pairs of a query and a key in them, and the keys that they read.
    prefills: int = 0
    prefill_pairs: int = 0
    prefill_keys: int = 0
    # The keys that all decoding requests read, and those of the longest.
    decode_keys: int = 0
    longest_decode: int = 0

    def pack(self) -> int:
        codes = (round(math.log2(part + 1) * _STEPS_PER_DOUBLING) for part in self)
        return sum(min(code, 2**_BITS - 1) << _BITS * index for index, code in enumerate(codes))

    @classmethod
    def unpack(cls, value: int) -> "Load":
        return cls(*(round(part) for part in unpack_loads(np.array([value]))[0].tolist()))

    def times(self, other: "Load") -> float:
        """At most how many times as long this takes as `other`."""
        return max((ours + 1) / (theirs + 1) for ours, theirs in zip(self, other, strict=True))

    def __str__(self) -> str:
        prefill = f"a prefill over about {_rounded(self.prefill_keys)} tokens of context"
        decode = f"a decode over about {_rounded(self.decode_keys)} tokens of context"
        parts = [prefill] * bool(self.prefills) + [decode] * bool(self.decode_keys)
        return " and ".join(parts) or "no request"


def unpack_loads(values: NDArray[np.int64]) -> NDArray[np.float64]:
    """[n, parts]"""
    codes = values[:, None] >> _BITS * np.arange(len(Load._fields)) & 2**_BITS - 1
    return np.asarray(np.exp2(codes / _STEPS_PER_DOUBLING) - 1, np.float64)


def _rounded(count: int) -> str:
    return f"{int(float(f'{count:.2g}')):,}"

"""What side traffic and weights are made of: int32 words, in parts that differ from each other.

A word is a seeded pattern plus a multiple of its part's number. Sums wrap, so they are exact.
"""

from collections.abc import Callable
from typing import Any

import torch

from stress.kinds import FailureKind

# Is given the fields of a row of the `failures` table.
Report = Callable[[dict[str, Any]], None]

_PART_FACTOR = 0x45D9F3B5


class Pattern:
    def __init__(self, size_bytes: int, seed: int, device: torch.device) -> None:
        # In whole 16 bytes, so that every part is aligned as a real tensor is.
        self.words = -(-size_bytes // 16) * 4
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randint(-(2**31), 2**31, (self.words,), generator=generator)
        self._words = drawn.int().to(device)

    def parts(self, numbers: list[int]) -> torch.Tensor:
        """[n, words]"""
        offsets = torch.tensor(numbers, dtype=torch.int64) * _PART_FACTOR
        return self._words + offsets.int().to(self._words.device)[:, None]


def wrong_word(where: str, element: int, seen: int, due: int) -> dict[str, Any]:
    """Fields of a row of the `failures` table."""
    seen, due = seen % 2**32, due % 2**32
    return {
        "kind": FailureKind.WRONG_RESULT,
        "mismatch": "altered",
        "element": element,
        "message": f"{where} has {seen:#010x} at word {element}, not {due:#010x}",
    }

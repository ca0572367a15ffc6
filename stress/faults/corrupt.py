"""Flips one bit of one valid row. It never waits for the GPU, so a graph can hold it."""

import torch

from stress.kinds import Phase
from stress.scenario.rank_faults import Corrupt

# The elements of a row's stamp that spell its sender, four bits each.
_SENDER_ELEMENTS = slice(5, 8)


def corrupt(
    fault: Corrupt, rows: torch.Tensor, counts: torch.Tensor | None, scales: torch.Tensor | None
) -> torch.Tensor:
    """`rows` is [N, H] or [L, N, H]. Returns whether there was a row to corrupt, as [1]."""
    data = (rows if rows.dim() == 3 else rows[None]).view(torch.uint8)
    scores = torch.ones(data.shape[:2], dtype=torch.int32, device=rows.device)
    if fault.side == "received" and fault.phase is Phase.DISPATCH:
        # A row that the rank sent itself has crossed no link, so the evidence can name one rank.
        wanted = fault.rank if fault.from_rank is None else fault.from_rank
        scores = (_senders(data, rows.element_size()) == wanted).int() + (fault.from_rank is None)
    if counts is not None:
        scores = scores * (torch.arange(data.shape[1], device=rows.device) < counts[:, None])
    best, index = scores.flatten().max(dim=0, keepdim=True)
    found = best > 0
    # The last bit of a row is the sign of its last element.
    byte, bit = divmod(8 * data.shape[2] - 1 if fault.bit is None else fault.bit, 8)
    if byte >= data.shape[2]:
        assert scales is not None
        block, byte = divmod(byte - data.shape[2], 4)
        words = (scales if scales.dim() == 3 else scales[None])[:, :, block]
        data = words.as_strided((*words.shape, 1), (*words.stride(), 1)).view(torch.uint8)
    chosen = torch.arange(scores.numel(), device=rows.device) == index
    data[:, :, byte] ^= (chosen & found).view(scores.shape).to(torch.uint8) << bit
    return found


def _senders(data: torch.Tensor, element_bytes: int) -> torch.Tensor:
    if element_bytes == 1:
        elements = data[:, :, _SENDER_ELEMENTS].int()
        nibbles = elements >> 7 << 3 | elements & 7
    else:
        elements = data.view(torch.int16)[:, :, _SENDER_ELEMENTS].int()
        nibbles = elements >> 12 & 8 | elements >> 4 & 7
    return nibbles[:, :, 0] | nibbles[:, :, 1] << 4 | nibbles[:, :, 2] << 8

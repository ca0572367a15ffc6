"""Attention proper in torch, a tile of scores at a time, and the merge of partial results.

T queries, S keys, H heads, G heads of keys and values (H is a multiple), B requests.
"""

from collections.abc import Sequence

import torch

# The output [T, H, Dv], and the natural log of the sum of exponentials [T, H], both float32.
Partial = tuple[torch.Tensor, torch.Tensor]

# Scores in a tile: what a core's cache holds, or enough to keep a GPU busy.
_TILE_ON_CPU, _TILE_ON_GPU = 2**18, 2**28
_TILE_QUERIES = 1024


def merge(first: Partial | None, second: Partial) -> Partial:
    """Attention over the keys of both. It overwrites `first`."""
    if first is None:
        return second
    total = torch.logaddexp(first[1], second[1])
    return first[0].lerp_(second[0], (second[1] - total).exp()[..., None]), total


class TorchCore:
    def __init__(self, device: torch.device, tile: int | None = None) -> None:
        self._tile = tile or (_TILE_ON_GPU if device.type == "cuda" else _TILE_ON_CPU)

    def prefill(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float
    ) -> Partial:
        """`q` [T, H, D], `k` [S, G, D], `v` [S, G, Dv]. If `causal`, T and S are equal."""
        rows = max(1, min(len(q), _TILE_QUERIES, int((self._tile / q.shape[1]) ** 0.5)))
        columns = max(rows, self._tile // (rows * q.shape[1]))
        parts = []
        for first in range(0, len(q), rows):
            queries, done = q[first : first + rows] * scale, None
            seen = first if causal else len(k)
            for start in range(0, seen, columns):
                keys = slice(start, min(start + columns, seen))
                done = merge(done, _attend(queries, k[keys], v[keys], None))
            if causal:
                keys, order = slice(first, first + rows), torch.arange(len(queries)).to(q.device)
                done = merge(done, _attend(queries, k[keys], v[keys], order > order[:, None]))
            assert done is not None
            parts.append(done)
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])

    def plan(self, contexts: Sequence[int], lengths: torch.Tensor) -> None:
        """Once in a step: each decoding request's context, longest first, and that as a tensor."""
        self._contexts, self._lengths = contexts, lengths

    def decode(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """`q` [B, H, D]. Each request attends over the start of `k` and `v`."""
        q, start, live = q * scale, 0, len(q)
        done = None
        while start < self._contexts[0]:
            while self._contexts[live - 1] <= start:
                live -= 1
            end = min(self._contexts[0], start + max(1, self._tile // (live * q.shape[1])))
            hidden = torch.arange(start, end, device=q.device) >= self._lengths[:live, None]
            part = _attend(q[:live], k[start:end], v[start:end], hidden)
            if done is None:
                done = part
            else:
                done[1][:live] = merge((done[0][:live], done[1][:live]), part)[1]
            start = end
        assert done is not None
        return done[0].to(q.dtype)


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, hidden: torch.Tensor | None
) -> Partial:
    """`hidden` [T, S] marks the keys that a query must not see. It leaves each at least one."""
    count, groups = len(q), k.shape[1]
    grouped = q.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2)
    scores = torch.bmm(grouped, k.permute(1, 2, 0))
    if hidden is not None:
        scores.unflatten(1, (count, -1)).masked_fill_(hidden[:, None], -torch.inf)
    peak = scores.amax(dim=2, keepdim=True)
    total = scores.sub_(peak).exp_().sum(dim=2, keepdim=True, dtype=torch.float32)
    parts = torch.bmm(scores, v.transpose(0, 1)) / total, total.log() + peak
    out, lse = (part.unflatten(1, (count, -1)).transpose(0, 1).flatten(1, 2) for part in parts)
    return out, lse[..., 0]

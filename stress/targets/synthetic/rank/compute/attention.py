"""One rank's attention layer: MLA or GQA, over seeded weights and a seeded cache.

All requests and layers of a rank share one cache, of which each reads as much as its context. So
the arithmetic is that of the real lengths, and the memory is that of the longest.
"""

from abc import ABC, abstractmethod

import torch

from stress.fields.steps import Operation
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.compute import libraries
from stress.targets.synthetic.rank.compute.cores import Partial, TorchCore, merge
from stress.targets.synthetic.rank.compute.metadata import Metadata
from stress.targets.synthetic.rank.compute.operations import Operations
from stress.traffic.scheduler import GroupBatch


def weights(rows: int, columns: int, like: torch.Tensor) -> torch.Tensor:
    """[rows, columns], scaled so that `x @ weights.T` is about as large as `x`."""
    return like.new_empty((rows, columns)).normal_(std=columns**-0.5)


class Attention(ABC):
    """A batch's rows are its decodes, longest context first, then its prefills, then padding."""

    def __init__(
        self, scenario: Scenario, like: torch.Tensor, metadata: Metadata, operations: Operations
    ) -> None:
        self._scenario = scenario
        self._model = model = scenario.model
        self._heads = scenario.local_heads
        self._metadata = metadata
        self._operations = operations
        self._scale = model.qk_dim**-0.5
        self.core: TorchCore | libraries.FlashInferCore = TorchCore(like.device)
        if scenario.compute.attention == "flashinfer":
            self.core = libraries.FlashInferCore(scenario, metadata, like.dtype)
        self.output = weights(model.hidden, self._heads * model.value_dim, like)
        # [tokens, heads of keys, width]
        self.cache = like.new_empty((0, *self._cache_row()))
        self._indexer: libraries.Indexer | None = None

    def plan(self, batch: GroupBatch) -> None:
        """Once in a step, before its layers."""
        self._batch = batch
        self._contexts = sorted(batch.decodes, reverse=True)
        self._reserve(max([0, *batch.decodes, *map(sum, batch.prefills)]))
        if batch.decodes:
            self._lengths = self._metadata.ints("context_lengths", self._contexts)
            self.core.plan(self._contexts, self._lengths)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] to the same. In a group, this is one rank's addend."""
        batch, first = self._batch, len(self._contexts)
        with self._operations(Operation.PROJECTION):
            q, fresh = self._project(x)
            heads = x.new_zeros((len(x), self._heads, self._model.value_dim))
            if first:
                self.cache[self._lengths.long() - 1] = fresh[:first]
        if first and self._indexer is not None:
            # A guard page is there to say which kernel ran into it.
            with self._operations(Operation.INDEXER, sync=self._metadata.guarded):
                self._indexer.logits(self._contexts, self._lengths)
        if first:
            self._decode(q[:first], heads[:first])
        for cached, new in batch.prefills:
            rows = slice(first, first + new)
            self.cache[cached : cached + new] = fresh[rows]
            heads[rows] = self._prefill(q[rows], cached)
            first += new
        with self._operations(Operation.OUTPUT):
            return heads.flatten(1) @ self.output.T

    def _prefill(self, q: torch.Tensor, cached: int) -> torch.Tensor:
        """Keys and values exist for one chunk of the prefix at a time."""
        chunk = self._batch.kv_chunk_each(self._scenario.scheduler.kv_chunk)
        done = self._over(q, slice(cached, cached + len(q)), None, causal=True)
        for start in range(0, cached, chunk):
            done = self._over(q, slice(start, min(start + chunk, cached)), done, causal=False)
        return done[0]

    def _over(self, q: torch.Tensor, keys: slice, done: Partial | None, causal: bool) -> Partial:
        with self._operations(Operation.EXPAND_KV):
            k, v = self.expand(self.cache[keys])
        with self._operations(Operation.PREFILL):
            return merge(done, self.core.prefill(q, k, v, causal, self._scale))

    def _reserve(self, tokens: int) -> None:
        if tokens <= len(self.cache):
            return
        size = max(libraries.PAGE_TOKENS, 1 << (tokens - 1).bit_length())
        more = self.cache.new_empty((size - len(self.cache), *self.cache.shape[1:])).normal_()
        self.cache = torch.cat([self.cache, more])
        if self._scenario.compute.indexer != "none":
            most = max([self._scenario.scheduler.max_num_seqs, *self._scenario.sizes.buckets])
            self._indexer = libraries.Indexer(self._metadata, size, most)

    @abstractmethod
    def _cache_row(self) -> tuple[int, int]: ...

    @abstractmethod
    def _project(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries [tokens, heads, D], and the tokens' rows of the cache."""

    @abstractmethod
    def expand(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values that these rows of the cache stand for."""

    @abstractmethod
    def _decode(self, q: torch.Tensor, out: torch.Tensor) -> None: ...


class Mla(Attention):
    """The cache holds a latent and a positional key for each token, shared by all heads."""

    def __init__(
        self, scenario: Scenario, like: torch.Tensor, metadata: Metadata, operations: Operations
    ) -> None:
        super().__init__(scenario, like, metadata, operations)
        model = self._model
        self._down = weights(model.q_rank + model.kv_rank + model.rope_dim, model.hidden, like)
        self._q_up = weights(self._heads * model.qk_dim, model.q_rank, like)
        self._kv_up = weights(self._heads * (model.nope_dim + model.v_dim), model.kv_rank, like)
        by_head = self._kv_up.unflatten(0, (self._heads, -1))
        self._k_up, self._v_up = by_head[:, : model.nope_dim], by_head[:, model.nope_dim :].mT

    def _cache_row(self) -> tuple[int, int]:
        return 1, self._model.kv_rank + self._model.rope_dim

    def _project(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        down, rank = x @ self._down.T, self._model.q_rank
        return (down[:, :rank] @ self._q_up.T).unflatten(1, (self._heads, -1)), down[:, None, rank:]

    def expand(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rank, nope = self._model.kv_rank, self._model.nope_dim
        both = (rows[:, 0, :rank] @ self._kv_up.T).unflatten(1, (self._heads, -1))
        positional = rows[:, :, rank:].expand(-1, self._heads, -1)
        return torch.cat([both[..., :nope], positional], dim=2), both[..., nope:]

    def _decode(self, q: torch.Tensor, out: torch.Tensor) -> None:
        """The absorbed form: the queries move into the latent space, and nothing is expanded."""
        rank, nope = self._model.kv_rank, self._model.nope_dim
        with self._operations(Operation.QUERY_BMM):
            absorbed = torch.bmm(q[..., :nope].transpose(0, 1), self._k_up).transpose(0, 1)
            q = torch.cat([absorbed, q[..., nope:]], dim=2)
        with self._operations(Operation.DECODE):
            latents = self.core.decode(q, self.cache, self.cache[..., :rank], self._scale)
        with self._operations(Operation.VALUE_BMM):
            torch.bmm(latents.transpose(0, 1), self._v_up, out=out.transpose(0, 1))


class Gqa(Attention):
    """The cache holds a key and a value for each token and each group of heads."""

    def __init__(
        self, scenario: Scenario, like: torch.Tensor, metadata: Metadata, operations: Operations
    ) -> None:
        super().__init__(scenario, like, metadata, operations)
        width = (self._heads + 2 * scenario.local_kv_heads) * self._model.head_dim
        self._qkv = weights(width, self._model.hidden, like)

    def _cache_row(self) -> tuple[int, int]:
        return self._scenario.local_kv_heads, 2 * self._model.head_dim

    def _project(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        both, width = x @ self._qkv.T, self._heads * self._model.head_dim
        q = both[:, :width].unflatten(1, (self._heads, -1))
        return q, both[:, width:].unflatten(1, self._cache_row())

    def expand(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return rows[..., : self._model.head_dim], rows[..., self._model.head_dim :]

    def _decode(self, q: torch.Tensor, out: torch.Tensor) -> None:
        with self._operations(Operation.DECODE):
            out.copy_(self.core.decode(q, *self.expand(self.cache), self._scale))

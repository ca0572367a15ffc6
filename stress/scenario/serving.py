"""`workload.scheduler` and `workload.compute`: how requests become batches, and what runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from stress.fields.units import AnyCase, Count, Section, fold_case

_Tokens = Annotated[Count, Field(le=2**19)]
_DEFAULT_CHUNK, _FIXED_SHAPE_CHUNK = 8192, 256
# vLLM splits a step into microbatches if every group has this many tokens.
_LEAST_TO_SPLIT_DECODE, _LEAST_TO_SPLIT_PREFILL = 32, 512
_PRESETS: dict[str, dict[str, Any]] = {
    "vllm": {},
    "vllm-0.36": {"padding": "graph"},
    "sglang": {
        "max_num_seqs": 128,
        "kv_chunk": 131_072,
        "mixed_batches": False,
        "idle_batch": "empty",
        "padding": "auto",
    },
}
_BUCKETS = {
    "vllm": (1, 2, 4, *range(8, 513, 8)),
    "vllm-0.36": (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)),
    "sglang": (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 513, 16)),
}


class Scheduler(Section):
    """Each limit is that of one attention group. The defaults are preset `vllm`, of 0.11."""

    preset: Annotated[Literal["vllm", "vllm-0.36", "sglang"], AnyCase] = "vllm"
    attention_tp: Count = 1
    max_num_seqs: _Tokens = 256
    # By default 8192, which preset `sglang` divides among the groups. See also `on`.
    prefill_chunk: _Tokens | None = None
    # How many cached tokens a prefill expands at once, over all of its requests.
    kv_chunk: Count = 65_536
    kv_tokens: Count = 400_000
    # False: a step that can prefill decodes nothing, and only decode steps use buckets.
    mixed_batches: bool = True
    idle_batch: Annotated[Literal["dummy", "empty"], AnyCase] = "dummy"
    # Which count of tokens a dummy batch takes for its number of requests.
    dummy_requests: Annotated[Literal["unpadded", "padded"], AnyCase] = "unpadded"
    padding: Annotated[Literal["max", "sum", "auto", "graph"], AnyCase] = "max"
    graph_buckets: Annotated[list[_Tokens], Field(max_length=256)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, value: Any) -> Any:
        value = {"preset": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        return {**_PRESETS.get(fold_case(str(value.get("preset"))), {}), **value}

    @property
    def low_latency_capacity(self) -> int:
        return 128 if self.preset == "sglang" else 256

    @property
    def buffer_holds_a_chunk(self) -> bool:
        """Whether each rank's buffer is made for a whole chunk, though its group shares that."""
        return self.preset == "vllm-0.36"

    @property
    def syncs_by_all_reduce(self) -> bool:
        return self.preset == "vllm-0.36"

    def on(self, fixed_shapes: bool, ranks: int) -> "Scheduler":
        """With the back end's default chunk, which is small if its output is padded to it."""
        is_small = fixed_shapes and self.buffer_holds_a_chunk and ranks > self.attention_tp
        if is_small and self.prefill_chunk is None:
            return self.model_copy(update={"prefill_chunk": _FIXED_SHAPE_CHUNK})
        return self

    def pads_to_largest(self, tokens: Sequence[int], prefill: bool, microbatches: int) -> bool:
        """Whether every group's batch is padded to the largest, in a step that fits no bucket."""
        if self.padding == "auto":
            return not prefill and 2 * sum(tokens) > max(tokens) * len(tokens)
        if self.padding == "graph":
            least = _LEAST_TO_SPLIT_PREFILL if prefill else _LEAST_TO_SPLIT_DECODE
            return microbatches > 1 and min(tokens) >= least
        return self.padding == "max"

    def sized_for(self, ranks: int) -> "Sizes":
        groups = ranks // self.attention_tp
        shared_by = groups if self.preset == "sglang" else 1
        chunk = self.prefill_chunk or max(1, _DEFAULT_CHUNK // shared_by)
        buckets = self.graph_buckets
        if buckets is None:
            buckets = self._default_buckets(chunk)
        usable = {size for size in buckets if size % self.attention_tp == 0}
        ordered = () if self.padding == "sum" else tuple(sorted(usable))
        most = max([chunk, 0 if self.mixed_batches else self.max_num_seqs, *ordered])
        return Sizes(groups, chunk, ordered, most + -most % self.attention_tp)

    def _default_buckets(self, chunk: int) -> list[int]:
        sizes = _BUCKETS[self.preset]
        largest = min(sizes[-1], self.max_num_seqs * (1 if self.preset == "sglang" else 2))
        if self.buffer_holds_a_chunk:
            # No bucket may overflow the buffer, and a full chunk has one of its own.
            sizes, largest = (*sizes, chunk), min(largest, chunk)
        return [size for size in sizes if size <= largest]


@dataclass(frozen=True)
class Sizes:
    """What follows from a scheduler and the number of ranks."""

    groups: int
    prefill_chunk: int
    buckets: tuple[int, ...]
    # Of a group's batch, with its padding.
    most_tokens: int


class Compute(Section):
    attention: Annotated[Literal["torch", "flashinfer", "none"], AnyCase] = "torch"
    gemm: Annotated[Literal["torch", "deepgemm", "none"], AnyCase] = "torch"
    # The paged logits of sparse attention, in decode.
    indexer: Annotated[Literal["deepgemm", "none"], AnyCase] = "none"
    # Wait for the GPU around each operation, so that an error names the one that caused it.
    sync: bool = False
    # After a CUDA error, run once more with `sync`.
    rerun: bool = True

    @property
    def libraries(self) -> set[str]:
        """The packages that the providers call."""
        packages = {"flashinfer": "flashinfer", "deepgemm": "deep_gemm"}
        return {packages[provider] for _, provider in self if provider in packages}

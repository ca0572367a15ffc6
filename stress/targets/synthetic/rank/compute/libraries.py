"""The optional providers: FlashInfer's attention, and DeepGEMM's FP8 GEMM and paged logits."""

import importlib.util
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch

from stress.errors import CannotStart
from stress.scenario.schema import Scenario
from stress.targets.synthetic.rank.compute.cores import Partial
from stress.targets.synthetic.rank.compute.metadata import Metadata

PAGE_TOKENS = 64
_BLOCK = 128
_FP8_MAX = 448.0
_MANTISSA_BITS = 2**23 - 1
_WORKSPACE_BYTES = 2**28
# DeepGEMM compiles a kernel for each shape, so every GEMM has one of these numbers of rows.
GEMM_ROWS = (128, 1024)
_INDEX_HEADS = 32
# Four UE8M0 bytes, each a scale of 1.
_UNIT_MX_SCALES = 0x7F7F7F7F
_VLLM_DEEP_GEMM = "vllm.third_party.deep_gemm"


def module_of(name: str) -> str:
    """vLLM carries a copy of DeepGEMM, which it uses if none is installed."""
    find = importlib.util.find_spec
    return _VLLM_DEEP_GEMM if name == "deep_gemm" and not find(name) and find("vllm") else name


def load(name: str) -> Any:
    try:
        return importlib.import_module(module_of(name))
    except Exception as error:
        raise CannotStart(
            f"workload.compute needs {name}, which fails to load: {error!r}"
        ) from None


def versions(scenario: Scenario) -> dict[str, str]:
    names = scenario.compute.libraries
    return {module_of(name): str(getattr(load(name), "__version__", "unknown")) for name in names}


class FlashInferCore:
    """The same calls as `TorchCore`."""

    def __init__(self, scenario: Scenario, metadata: Metadata, dtype: torch.dtype) -> None:
        self._library = library = load("flashinfer")
        self._scenario, self._metadata, self._dtype = scenario, metadata, dtype
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=metadata.device)
        if scenario.model.attention == "mla":
            self._paged = library.mla.BatchMLAPagedAttentionWrapper(workspace)
        else:
            self._paged = library.BatchDecodeWithPagedKVCacheWrapper(
                workspace, "NHD", use_tensor_cores=True
            )

    def prefill(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float
    ) -> Partial:
        out, lse = self._library.single_prefill_with_kv_cache(
            q, k, v, causal=causal, sm_scale=scale, return_lse=True
        )
        # Its logarithms are to base 2.
        return out.float(), lse * math.log(2)

    def plan(self, contexts: Sequence[int], lengths: torch.Tensor) -> None:
        scenario, model, metadata = self._scenario, self._scenario.model, self._metadata
        pages = [-(-context // PAGE_TOKENS) for context in contexts]
        starts = metadata.place("page_starts", torch.tensor([0, *pages]).cumsum(0).int())
        table = metadata.place("pages", torch.cat([torch.arange(n) for n in pages]).int())
        scale, types = model.qk_dim**-0.5, {"q_data_type": self._dtype, "kv_data_type": self._dtype}
        if model.attention == "mla":
            queries = metadata.ints("query_starts", range(len(contexts) + 1))
            shapes = (scenario.local_heads, model.kv_rank, model.rope_dim, PAGE_TOKENS)
            self._paged.plan(queries, starts, table, lengths, *shapes, False, scale, **types)
        else:
            last = metadata.ints("last_page", [(n - 1) % PAGE_TOKENS + 1 for n in contexts])
            shapes = (scenario.local_heads, scenario.local_kv_heads, model.head_dim, PAGE_TOKENS)
            self._paged.plan(starts, table, last, *shapes, sm_scale=scale, **types)

    def decode(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> torch.Tensor:
        keys, values = (cache.unflatten(0, (-1, PAGE_TOKENS)) for cache in (k, v))
        if self._scenario.model.attention == "mla":
            rank = v.shape[-1]
            out = self._paged.run(
                q[..., :rank], q[..., rank:], values[:, :, 0], keys[:, :, 0, rank:]
            )
        else:
            out = self._paged.run(q.contiguous(), (keys, values))
        return cast(torch.Tensor, out)


class Fp8Linear:
    """`x @ weight.T`, with a scale for each 128 channels of a row and each 128 x 128 weights."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._library = load("deep_gemm")
        blocks = weight.float().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
        scales = _scales(blocks.abs().amax(dim=(1, 3), keepdim=True))
        values = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
        self._weight = values, scales[:, 0, :, 0].contiguous()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        outputs = []
        for slab in x.split(GEMM_ROWS[-1]):
            rows = next(size for size in GEMM_ROWS if size >= len(slab))
            padded = torch.nn.functional.pad(slab, (0, 0, 0, rows - len(slab)))
            blocks = padded.float().unflatten(1, (-1, _BLOCK))
            scales = _scales(blocks.abs().amax(dim=2, keepdim=True))
            values = (blocks / scales).to(torch.float8_e4m3fn).flatten(1)
            out = x.new_empty((rows, len(self._weight[0])))
            self._library.fp8_gemm_nt((values, scales[..., 0].contiguous()), self._weight, out)
            outputs.append(out[: len(slab)])
        return torch.cat(outputs)


class Indexer:
    """The logits by which sparse attention picks a decoding request's keys."""

    def __init__(self, metadata: Metadata, cache_tokens: int, most_requests: int) -> None:
        self._library = load("deep_gemm")
        self._metadata = metadata
        pages, device = cache_tokens // PAGE_TOKENS, metadata.device
        self.keys = torch.randn(pages, PAGE_TOKENS * _BLOCK, device=device).to(torch.float8_e4m3fn)
        # Later releases have one call for FP8 and FP4. On SM100 it takes only MX scales.
        self._is_unified = not hasattr(self._library, "fp8_paged_mqa_logits")
        self._takes_mx = self._is_unified and torch.cuda.get_device_capability(device)[0] == 10
        one, dtype = (_UNIT_MX_SCALES, torch.int32) if self._takes_mx else (1, torch.float32)
        ones = partial(torch.full, fill_value=one, dtype=dtype, device=device)
        # A page holds its tokens' keys, and then a scale for each.
        parts = self.keys, ones((pages, PAGE_TOKENS))
        self._cache = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
        self._query_scales = ones((most_requests, 1, _INDEX_HEADS))
        queries = torch.randn(most_requests, 1, _INDEX_HEADS, _BLOCK, device=device)
        self.queries = queries.to(torch.float8_e4m3fn)
        self.weights = torch.rand(most_requests, _INDEX_HEADS, device=device)

    def logits(self, contexts: Sequence[int], lengths: torch.Tensor) -> torch.Tensor:
        """Float32 [requests, at least the longest context]."""
        library, count, lengths = self._library, len(contexts), lengths.view(-1, 1)
        pages = torch.arange(-(-contexts[0] // PAGE_TOKENS), dtype=torch.int32)
        table = self._metadata.place("index_pages", pages.to(lengths.device).repeat(count, 1))
        # SM100 asks which request each row of queries belongs to.
        owners = {"indices": self._metadata.ints("owners", range(count))} if self._takes_mx else {}
        schedule = library.get_paged_mqa_logits_metadata(
            lengths, PAGE_TOKENS, library.get_num_sms(), **owners
        )
        arguments = (
            self._cache.view(len(self._cache), PAGE_TOKENS, 1, -1),
            self.weights[:count],
            lengths,
            table,
            schedule,
            len(pages) * PAGE_TOKENS,
        )
        if self._is_unified:
            queries = self.queries[:count], self._query_scales[:count] if self._takes_mx else None
            logits = library.fp8_fp4_paged_mqa_logits(queries, *arguments, **owners)
        else:
            logits = library.fp8_paged_mqa_logits(self.queries[:count], *arguments, False)
        return cast(torch.Tensor, logits)


def _scales(peaks: torch.Tensor) -> torch.Tensor:
    """Powers of two: SM100 keeps only a scale's exponent, and DeepGEMM traps on any other bit."""
    exact = peaks.clamp(min=1e-4) / _FP8_MAX
    return ((exact.view(torch.int32) + _MANTISSA_BITS) & ~_MANTISSA_BITS).view(torch.float32)

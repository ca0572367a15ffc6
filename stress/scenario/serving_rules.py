"""The rules that tie requests, their scheduler and their compute to the rest of a scenario."""

import itertools
from collections.abc import Iterator

from stress.backends.spec import BackendSpec
from stress.fields.problems import FieldError, Path
from stress.scenario.expect import Expect
from stress.scenario.model import Model
from stress.scenario.serving import Compute, Scheduler
from stress.scenario.topology import Topology
from stress.scenario.workload import DEFAULT_TOKENS, Workload

# For each rule: whether it is broken, the key at fault and the message.
_Rules = Iterator[tuple[object, Path, str]]
_NEEDS_REQUESTS = "has no effect without workload.requests"
_FLASHINFER_DIMS = ((64, 64), (128, 128), (256, 256), (192, 128))


def check_serving(
    workload: Workload,
    model: Model,
    topology: Topology,
    spec: BackendSpec,
    expect: Expect,
    *,
    guard_pages: bool,
    survives: bool,
) -> None:
    if workload.requests is None:
        rules = _without_requests(workload, expect, guard_pages)
    else:
        rules = itertools.chain(
            _with_requests(workload, model, topology, survives),
            _providers(workload.compute or Compute(), model, spec, guard_pages),
        )
    for broken, path, message in rules:
        if broken:
            raise FieldError(path, message)


def _without_requests(workload: Workload, expect: Expect, guard_pages: bool) -> _Rules:
    yield workload.scheduler, ("workload", "scheduler"), _NEEDS_REQUESTS
    yield workload.compute, ("workload", "compute"), _NEEDS_REQUESTS
    yield guard_pages, ("guard_pages",), _NEEDS_REQUESTS
    yield expect.operation, ("expect", "operation"), _NEEDS_REQUESTS


def _with_requests(workload: Workload, model: Model, topology: Topology, survives: bool) -> _Rules:
    scheduler = workload.scheduler or Scheduler()
    size = scheduler.attention_tp
    heads, kv_heads = model.local_heads(size), model.local_kv_heads(size)
    yield (
        workload.tokens_per_rank != DEFAULT_TOKENS,
        ("workload", "tokens_per_rank"),
        "the requests decide each batch: leave it out",
    )
    for count, noun in ((topology.ranks, "ranks"), (model.heads, "heads")):
        path = ("workload", "scheduler", "attention_tp")
        yield count % size, path, f"must divide the {count} {noun}"
    yield (
        model.attention == "gqa" and heads % kv_heads,
        ("model", "kv_heads"),
        f"a rank's {kv_heads} must divide its {heads} heads",
    )
    yield (
        survives,
        ("backend_options", "enable_shrink"),
        "the token counts of workload.requests need every rank: leave one of them out",
    )
    yield (
        workload.cuda_graph and not scheduler.sized_for(topology.ranks).buckets,
        ("workload", "cuda_graph"),
        "the scheduler has no graph bucket to capture",
    )


def _providers(compute: Compute, model: Model, spec: BackendSpec, guard_pages: bool) -> _Rules:
    on_cpus = spec.needs_gpu is False
    needs_gpu = f"needs a GPU back end, not {spec.name}"
    yield on_cpus and guard_pages, ("guard_pages",), needs_gpu
    for key, provider in compute:
        is_a_library = provider in ("flashinfer", "deepgemm")
        yield on_cpus and is_a_library, ("workload", "compute", key), f"{provider} {needs_gpu}"
    for key in ("hidden", "intermediate"):
        uneven = compute.gemm == "deepgemm" and getattr(model, key) % 128
        yield uneven, ("model", key), "DeepGEMM's FP8 GEMM needs a multiple of 128"
    if compute.attention == "flashinfer":
        is_built = (model.qk_dim, model.value_dim) in _FLASHINFER_DIMS
        is_built &= model.attention == "gqa" or (model.kv_rank, model.rope_dim) == (512, 64)
        yield (
            not is_built,
            ("workload", "compute", "attention"),
            "flashinfer takes DeepSeek's MLA dimensions, or GQA heads of 64, 128 or 256",
        )
    yield (
        compute.indexer != "none" and compute.attention == "none",
        ("workload", "compute", "indexer"),
        "is a part of attention, which is none",
    )

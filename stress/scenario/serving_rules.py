"""The rules that tie requests, their scheduler and their compute to the rest of a scenario."""

from collections.abc import Iterator

from stress.kinds import Phase
from stress.scenario.problems import FieldError, Path
from stress.scenario.rank_faults import KernelFault, RankFault
from stress.scenario.schema import DEFAULT_TOKENS, Scenario

_NEEDS_REQUESTS = "has no effect without workload.requests"
_FLASHINFER_DIMS = ((64, 64), (128, 128), (256, 256), (192, 128))


def check_serving(scenario: Scenario) -> None:
    rules = _without_requests if scenario.workload.requests is None else _with_requests
    for broken, path, message in rules(scenario):
        if broken:
            raise FieldError(path, message)


def _without_requests(scenario: Scenario) -> Iterator[tuple[object, Path, str]]:
    workload = scenario.workload
    yield workload.scheduler, ("workload", "scheduler"), _NEEDS_REQUESTS
    yield workload.compute, ("workload", "compute"), _NEEDS_REQUESTS
    yield scenario.guard_pages, ("guard_pages",), _NEEDS_REQUESTS
    yield scenario.expect.operation, ("expect", "operation"), _NEEDS_REQUESTS
    for index, fault in enumerate(scenario.faults):
        if isinstance(fault, RankFault):
            message = f"there is no {fault.phase} without workload.requests"
            yield fault.phase in (Phase.SYNC, Phase.ATTENTION), ("faults", index), message
        if isinstance(fault, KernelFault):
            yield fault.operation, ("faults", index, "operation"), _NEEDS_REQUESTS


def _with_requests(scenario: Scenario) -> Iterator[tuple[object, Path, str]]:
    model, size = scenario.model, scenario.scheduler.attention_tp
    yield (
        scenario.workload.tokens_per_rank != DEFAULT_TOKENS,
        ("workload", "tokens_per_rank"),
        "the requests decide each batch: leave it out",
    )
    for count, noun in ((scenario.topology.ranks, "ranks"), (model.heads, "heads")):
        path = ("workload", "scheduler", "attention_tp")
        yield count % size, path, f"must divide the {count} {noun}"
    yield (
        model.attention == "gqa" and scenario.local_heads % scenario.local_kv_heads,
        ("model", "kv_heads"),
        f"a rank's {scenario.local_kv_heads} must divide its {scenario.local_heads} heads",
    )
    yield (
        scenario.survives,
        ("backend_options", "enable_shrink"),
        "the token counts of workload.requests need every rank: leave one of them out",
    )
    yield (
        scenario.workload.cuda_graph and not scenario.sizes.buckets,
        ("workload", "cuda_graph"),
        "the scheduler has no graph bucket to capture",
    )
    yield from _providers(scenario)


def _providers(scenario: Scenario) -> Iterator[tuple[object, Path, str]]:
    model, compute = scenario.model, scenario.compute
    on_cpus = scenario.backend_info.needs_gpu is False
    needs_gpu = f"needs a GPU back end, not {scenario.backend}"
    yield on_cpus and scenario.guard_pages, ("guard_pages",), needs_gpu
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

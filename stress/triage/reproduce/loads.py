"""Chooses the load that is likeliest to provoke the failure's real cause."""

import re

from stress.deployment import scenario_values
from stress.deployment.scenario_values import ScenarioValue, assumed, stated
from stress.kinds import FailureKind as Kind
from stress.scenario.serving import Scheduler
from stress.triage.diagnose.diagnosis import TriageCase
from stress.triage.diagnose.findings import Observation
from stress.triage.reproduce import job_shape, requests
from stress.triage.reproduce.draft import Draft, plain

STEPS = 1000
RACE_STEPS = 20_000
MAX_LADDER_TOKENS = 2**19  # the most that a scheduler takes
# With this many requests of this length, a decode has fewer pieces of work than a GPU has SMs.
SHORT_BURST, SHORT_PROMPT_TOKENS = 8, 2048

_OF_A_KERNEL = (Kind.ILLEGAL_ADDRESS, Kind.LAUNCH_FAILURE, Kind.DEVICE_ASSERT, Kind.TMA_DESCRIPTOR)
_OF_A_RACE = (Kind.EP_TIMEOUT, Kind.STALL, Kind.NETWORK_ERROR, Kind.WRONG_RESULT, *_OF_A_KERNEL)
_SPARSE_ATTENTION = re.compile(r"glm.?5|deepseek.?v(?:3[._]?2|4)", re.IGNORECASE)


def add_load(draft: Draft, case: TriageCase, failure: Observation, drill: bool) -> None:
    """A drill gets the plainest load in which its fault can act."""
    job, values, spec = case.evidence.job, draft.values, draft.spec
    captures = job_shape.in_capture(failure)
    values["workload.steps"] = assumed(STEPS, "raise it to hunt a rare failure")
    values["workload.routing"] = _routing(draft, case, failure)
    if spec.has_fixed_shapes:
        values["workload.max_tokens_per_rank"] = scenario_values.capacity(job)
    if job.text("two_batch"):
        values["workload.overlap"] = stated("two_batch", job, "two_batch")
    if captures:
        values["workload.cuda_graph"] = ScenarioValue(True, "the failure was in graph capture")
    hunts_a_kernel = not drill and failure.kind in _OF_A_KERNEL and _is_outside_ep(draft, case)
    if requests.applies(case, failure):
        values.update(requests.values(case, failure, draft, STEPS))
    elif captures or failure.kind is Kind.CUBLAS_FAILURE or hunts_a_kernel:
        _small_decodes(draft, case)
    elif not drill and failure.kind in _OF_A_RACE and spec.uses_rdma and not spec.has_fixed_shapes:
        _boundary_batches(draft, case, failure)
    else:
        values["workload.tokens_per_rank"] = scenario_values.tokens(
            job, draft.backend, failure.phase
        )
    attends = "workload.scheduler.preset" in values and "workload.compute.attention" not in values
    if not drill and attends and failure.kind in (Kind.ILLEGAL_ADDRESS, Kind.CUBLAS_FAILURE):
        _expose_stray_reads(draft, case)


def _is_outside_ep(draft: Draft, case: TriageCase) -> bool:
    """Whether attention or a GEMM is likelier to have faulted than the exchange."""
    return not draft.spec.uses_rdma or _has_paged_logits(case)


def _has_paged_logits(case: TriageCase) -> bool:
    return bool(_SPARSE_ATTENTION.search(case.evidence.job.text("model")))


def _routing(draft: Draft, case: TriageCase, failure: Observation) -> ScenarioValue[object]:
    model, ranks = draft.model, draft.ranks
    is_even = model.num_experts % ranks == 0 and not model.redundant_experts
    if case.diagnosis.suspects and failure.kind is Kind.EP_TIMEOUT and is_even and ranks > 1:
        rank = job_shape.suspect(case, failure, ranks).value
        hot = {"kind": "hot_rank", "rank": rank, "share": 0.5}
        return assumed(hot, "loads the paths of the first suspect")
    return assumed({"kind": "zipf", "alpha": 1.2}, "real routing is skewed")


def _small_decodes(draft: Draft, case: TriageCase) -> None:
    """Real attention and GEMMs, on the small and odd batches that kernels get wrong."""
    scheduler = requests.job_scheduler(case, draft)
    groups = Scheduler.model_validate(plain(scheduler)).sized_for(draft.ranks).groups
    burst = {"size": SHORT_BURST * groups, "every": 50}
    prompts = {"kind": "ladder", "max": SHORT_PROMPT_TOKENS}
    draft.put(
        "workload.requests",
        {
            "burst": assumed(burst, "small batches, which leave some SMs with no work"),
            "prompt": assumed(prompts, "lengths at and around each power of two"),
            "output": assumed({"kind": "uniform", "max": 32}, "a batch shrinks to nothing"),
        },
    )
    draft.put("workload.scheduler", scheduler)


def _boundary_batches(draft: Draft, case: TriageCase, failure: Observation) -> None:
    """The exchange in a tight loop, with empty ranks beside batches of every awkward size."""
    most = scenario_values.tokens(case.evidence.job, draft.backend, failure.phase)
    most = ScenarioValue(min(most.value, MAX_LADDER_TOKENS), most.comment, most.is_assumed)
    values, prompts = draft.values, {"kind": "ladder", "max": most.value}
    values["workload.steps"] = assumed(RACE_STEPS, "a race is rare; raise it to hunt for longer")
    if draft.model.groups > 1:
        values["workload.routing"] = assumed("group_limited", "it leaves some paths with no token")
    draft.put(
        "workload.requests",
        {
            "rate": assumed(0.75 * draft.ranks, "in each step, some ranks have no tokens"),
            "prompt": assumed(prompts, "batches at and around each power of two"),
            "output": assumed(1, "each request is one batch"),
        },
    )
    draft.put(
        "workload.scheduler",
        {
            "preset": assumed("sglang", "its idle ranks send nothing"),
            "prefill_chunk": most,
            "max_num_seqs": assumed(1, "each request is one batch"),
            "kv_tokens": assumed(2 * most.value, "room for the longest"),
            "padding": assumed("sum", "the ranks' batches differ"),
        },
    )
    nothing = assumed("none", "compute would slow the loop")
    draft.put("workload.compute", {"attention": nothing, "gemm": nothing})


def _expose_stray_reads(draft: Draft, case: TriageCase) -> None:
    if _has_paged_logits(case):
        indexer = stated("deepgemm", case.evidence.job, "model")
        draft.values["workload.compute.indexer"] = indexer
    draft.values["guard_pages"] = assumed(True, "a read past a buffer then always faults")

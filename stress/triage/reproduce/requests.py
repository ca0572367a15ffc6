"""Adds requests and a scheduler, for failures that a fixed batch on each rank cannot provoke."""

from dataclasses import replace
from typing import Any

from stress.backends.registry import backend_spec
from stress.deployment import scenario_values
from stress.deployment.scenario_values import ScenarioValue, assumed, stated
from stress.fields.units import MAX_LENGTH
from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.scenario.model import Model
from stress.scenario.serving import Scheduler
from stress.triage.diagnose import notes
from stress.triage.diagnose.diagnosis import TriageCase
from stress.triage.diagnose.findings import Observation
from stress.triage.reproduce.draft import Draft

LONG_CONTEXT_TOKENS = 32_768
_MAX_BATCH = 2**19  # the most that a scheduler takes
_MIXED_PROMPTS = {"kind": "lognormal", "median": 2000, "max": LONG_CONTEXT_TOKENS}
_OF_DP_ATTENTION = (Phase.DUMMY_BATCH, Phase.SYNC, Phase.ATTENTION)
_BEFORE_ANY_REQUEST = (Phase.INIT, Phase.WARMUP, Phase.GRAPH_CAPTURE)
_NOT_OF_REQUESTS = (Kind.TRANSPORT_INIT, Kind.GRAPH_CAPTURE, Kind.EP_ASSERTION)


def applies(case: TriageCase, failure: Observation) -> bool:
    """Whether the failure is about DP-attention or a long context."""
    if failure.phase in _BEFORE_ANY_REQUEST or failure.kind in _NOT_OF_REQUESTS:
        return False
    hangs = failure.kind in (Kind.STALL, Kind.COLLECTIVE_TIMEOUT)
    return bool(
        failure.kind is Kind.DP_BATCH_MISMATCH
        or failure.phase in _OF_DP_ATTENTION
        or (hangs and case.evidence.job.text("dp_attention"))
        or _long_prompt(case)
    )


def values(
    case: TriageCase, failure: Observation, draft: Draft, steps: int
) -> dict[str, ScenarioValue[Any]]:
    """Scenario values by dotted path. The load lasts `steps`, or until a long prompt is done."""
    scheduler = job_scheduler(case, draft)
    if failure.signature == "dummy_batch_too_large":
        why = "the rule of the vLLM that prints this message"
        scheduler["dummy_requests"] = ScenarioValue("padded", why)
    sizes = Scheduler.model_validate({key: v.value for key, v in scheduler.items()})
    sized = sizes.sized_for(draft.ranks)
    prompt = _long_prompt(case)
    if failure.kind is Kind.DP_BATCH_MISMATCH or failure.phase is Phase.DUMMY_BATCH:
        prompt = prompt or assumed(LONG_CONTEXT_TOKENS, "it keeps one rank busy for several steps")
    found: dict[str, ScenarioValue[Any]] = {}
    if prompt is None:
        found["workload.requests.rate"] = assumed(0.5, "some ranks prefill while others decode")
        found["workload.requests.prompt"] = assumed(_MIXED_PROMPTS, "the log gives no lengths")
    else:
        chunks = -(-prompt.value // sized.prefill_chunk)
        burst = {"size": 1, "every": chunks + 1}
        found["workload.requests.burst"] = assumed(burst, "one prompt at a time; the rest are idle")
        found["workload.requests.prompt"] = prompt
        found["workload.requests.output"] = assumed(1, "the load is the prefill")
        if chunks > steps:
            found["workload.steps"] = assumed(chunks, "enough for the whole prompt")
        if prompt.value >= sizes.kv_tokens:
            scheduler["kv_tokens"] = assumed(prompt.value + 1, "room for the prompt")
    found |= {f"workload.scheduler.{key}": value for key, value in scheduler.items()}
    padded_to = min(sized.prefill_chunk, prompt.value) if prompt and sized.groups > 1 else 0
    if sizes.dummy_requests == "padded" and padded_to > sizes.max_num_seqs:
        found["expect.failure"] = ScenarioValue(str(Kind.DP_BATCH_MISMATCH), "by `dummy_requests`")
        found["reproduction"] = ScenarioValue("modelled", "no engine code runs")
    return found


def _engine(case: TriageCase) -> ScenarioValue[str]:
    if engine := case.evidence.job.text("engine"):
        return stated(engine, case.evidence.job, "engine")
    if any(event.writer.startswith(("DP", "PP", "TP")) for event in case.evidence.events.values()):
        return assumed("sglang", "the lines have SGLang's prefix")
    return assumed("vllm", "no engine is named")


def _splits_heads(model: Model, group: int) -> bool:
    whole = model.heads % group == 0
    return whole and model.local_heads(group) % model.local_kv_heads(group) == 0


def _long_prompt(case: TriageCase) -> ScenarioValue[int] | None:
    job = case.evidence.job
    if (length := job.number("input_length") or 0) >= LONG_CONTEXT_TOKENS:
        return stated(min(length, MAX_LENGTH), job, "input_length")
    descriptor = notes.descriptor_of(list(case.evidence.events.values()))
    cached = max(descriptor.shape, default=0) if descriptor and descriptor.bad_strides else 0
    if LONG_CONTEXT_TOKENS <= cached <= MAX_LENGTH - scenario_values.DEFAULT_CHUNK:
        why = f"the descriptor's {cached} cached tokens, and a chunk that attends to them"
        return assumed(cached + scenario_values.DEFAULT_CHUNK, why)
    return None


def job_scheduler(case: TriageCase, draft: Draft) -> dict[str, ScenarioValue[Any]]:
    """The keys of `workload.scheduler` that make batches as the job's engine did."""
    job, backend = case.evidence.job, draft.backend
    found: dict[str, ScenarioValue[Any]] = {"preset": _engine(case)}
    group = max((job.number("tp") or 1) // job.attention_dp, 1)
    if group > 1 and draft.ranks % group == 0 and _splits_heads(draft.model, group):
        found["attention_tp"] = stated(group, job, "tp")
    if requests := job.number("requests"):
        found["max_num_seqs"] = stated(max(requests // job.attention_dp, 1), job, "requests")
    if backend_spec(backend).has_fixed_shapes:
        capacity = min(scenario_values.capacity(job).value, _MAX_BATCH)
        found["prefill_chunk"] = assumed(capacity, "no more fit the low-latency buffer")
        seqs = found["max_num_seqs"].value if "max_num_seqs" in found else capacity
        found["graph_buckets"] = assumed([min(seqs, capacity)], "none may exceed the buffer")
        if seqs > capacity:
            found["max_num_seqs"] = found["prefill_chunk"]
    elif job.number("chunk"):
        found["prefill_chunk"] = scenario_values.tokens(job, backend, Phase.PREFILL)
    for key in found.keys() & {"max_num_seqs", "prefill_chunk"}:
        found[key] = replace(found[key], value=min(found[key].value, _MAX_BATCH))
    return found

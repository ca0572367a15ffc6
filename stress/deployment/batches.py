"""The workload of a launch: its buffer, its scheduler's limits, and requests that fill them."""

from typing import Any

from stress.backends.spec import BackendSpec
from stress.deployment import scenario_values
from stress.deployment.draft import Draft
from stress.deployment.scenario_values import DEFAULT_CHUNK, ScenarioValue, assumed, stated
from stress.deployment.settings import JobSettings
from stress.scenario.model import Model
from stress.scenario.serving import Scheduler

STEPS = 1000
_VLLM_SMALL_CHUNK, _VLLM_REQUESTS, _SGLANG_REQUESTS = 256, 1024, 128
_MAX_BATCH, _MAX_BUCKETS, _MAX_RATE = 2**19, 256, 4096
_PROMPT_TOKENS, _LONGEST_PROMPT, _OUTPUT_TOKENS = 2000, 32_768, 200
_SGLANG_UNCHUNKED, _SGLANG_DRAFT_TOKENS = 16_384, 4
_VLLM_EPLB_STEPS, _SGLANG_EPLB_STEPS = 3000, 1000
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_UNSEEN = "a launch does not show its requests"
Values = dict[str, ScenarioValue[Any]]


def add_workload(
    draft: Draft, job: JobSettings, spec: BackendSpec, model: Model, ranks: int
) -> None:
    role = _ROLES.get(job.text("role"), job.text("role"))
    group = _attention_tp(draft, job, model, ranks)
    chunk = _chunk(job, spec, ranks // group)
    workload: Values = {"steps": assumed(STEPS, "raise it, or soak, to find what is rare")}
    # The most tokens that a group decodes at once.
    room = _MAX_BATCH
    if capacity := _capacity(job, spec, chunk):
        workload["max_tokens_per_rank"], room = capacity, min(room, capacity.value * group)
    if spec.enforces_capacity(prefill=True) and chunk.value > room:
        chunk = assumed(room, "no more fit the buffer")
    room = min(room, chunk.value) if job.text("engine") == "vllm" else room
    running = _running(job, room)
    workload["cuda_graph"] = graphs = _graphs(job, spec, role)
    if job.text("two_batch"):
        workload["overlap"] = stated("two_batch", job, "two_batch")
    workload["routing"] = _routing(model)
    workload |= {f"rebalance.{key}": value for key, value in _rebalance(draft, job).items()}
    if role == "decode":
        tokens = -(-running.value // group // (2 if job.text("two_batch") else 1))
        why = f"{running.comment}. Every batch is a full decode, {stated(0, job, 'role').comment}"
        workload["tokens_per_rank"] = ScenarioValue(tokens, why, running.is_assumed)
    else:
        limits = _scheduler(job, group, chunk, running)
        limits |= _buckets(job, limits, graphs.value, ranks, room)
        load = _requests(job, role, chunk.value, running.value, ranks // group)
        workload |= {f"requests.{key}": value for key, value in load.items()}
        workload |= {f"scheduler.{key}": value for key, value in limits.items()}
    draft.values |= {f"workload.{key}": value for key, value in workload.items()}


def _scheduler(
    job: JobSettings, group: int, chunk: ScenarioValue[int], running: ScenarioValue[int]
) -> Values:
    preset = "vllm-0.36" if job.text("engine") == "vllm" else "sglang"
    limits: Values = {"preset": stated(preset, job, "engine")}
    if group > 1:
        limits["attention_tp"] = stated(group, job, "attention_dp", "tp")
    if job.text("mixed_batches"):
        limits["mixed_batches"] = stated(True, job, "mixed_batches")
    return limits | {"prefill_chunk": chunk, "max_num_seqs": running}


def prompt_lengths(job: JobSettings) -> ScenarioValue[dict[str, Any]]:
    # A prompt must leave room for its output.
    longest = min((job.number("context") or 2**30) * 3 // 4 or 1, _LONGEST_PROMPT)
    lengths = {"kind": "lognormal", "median": min(_PROMPT_TOKENS, 1 + longest // 4), "max": longest}
    return assumed(lengths, _UNSEEN)


def _routing(model: Model) -> ScenarioValue[dict[str, Any]]:
    routing: dict[str, Any] = {"kind": "zipf", "alpha": 1.2}
    size, rest = divmod(model.num_experts, model.groups)
    if not rest and model.num_topk <= size * model.topk_groups < model.num_experts:
        routing["group_limited"] = True
    return assumed(routing, "real routing is skewed")


def _rebalance(draft: Draft, job: JobSettings) -> Values:
    if not job.text("eplb"):
        for key in (key for key in ("eplb_steps", "eplb_async") if key in job.settings):
            draft.ignored.append(f"{job.settings[key].origin}: there is no --enable-eplb")
        return {}
    is_vllm, default = (
        job.text("engine") == "vllm",
        f"the default with {job.settings['eplb'].origin}",
    )
    every = ScenarioValue(_VLLM_EPLB_STEPS if is_vllm else _SGLANG_EPLB_STEPS, default)
    if steps := job.number("eplb_steps"):
        every = stated(steps, job, "eplb_steps")
    mode = ScenarioValue("background" if is_vllm else "blocking", default)
    if given := job.text("eplb_async").lower():
        mode = stated("blocking" if given in ("false", "0") else "background", job, "eplb_async")
    return {
        "every": every,
        "first_step": assumed(2, "so that a short run rebalances too"),
        "mode": mode,
        "expert_size": assumed("64KiB", "the real weights of every layer would fill the GPU"),
    }


def _attention_tp(draft: Draft, job: JobSettings, model: Model, ranks: int) -> int:
    size = max((job.number("tp") or 1) // job.attention_dp, 1)
    heads = model.local_heads(size)
    if (
        ranks % size
        or model.heads % size
        or heads % model.local_kv_heads(size) * (model.attention == "gqa")
    ):
        why = f"{model.heads} heads do not divide among {size} ranks"
        draft.premises.append(f"each rank attends alone, since {why}")
        return 1
    return size


def _chunk(job: JobSettings, spec: BackendSpec, groups: int) -> ScenarioValue[int]:
    """SGLang divides its chunk among the attention groups, and vLLM gives each the whole."""
    share = job.attention_dp
    divided = f", over {share} attention groups" if share > 1 else ""
    if job.number("chunk") == -1:
        why = f"{job.settings['chunk'].origin} turns chunks off, so a full prefill batch stands in"
        return assumed(_SGLANG_UNCHUNKED, why)
    if tokens := job.number("chunk"):
        value = max(1, min(tokens // share, _MAX_BATCH))
        return ScenarioValue(value, stated(value, job, "chunk").comment + divided)
    if job.text("engine") == "vllm" and spec.has_fixed_shapes and groups > 1:
        return assumed(_VLLM_SMALL_CHUNK, "vLLM's default for this back end")
    return assumed(max(1, DEFAULT_CHUNK // share), f"the default on GPUs under 160 GiB{divided}")


def _capacity(
    job: JobSettings, spec: BackendSpec, chunk: ScenarioValue[int]
) -> ScenarioValue[int] | None:
    if not spec.enforces_capacity(prefill=False):
        return None
    # Before vLLM had a flag for the back end, its buffer did not follow the chunk.
    is_old = "exchange" in job.settings and "VLLM_" in job.settings["exchange"].origin
    if job.text("engine") == "vllm" and not (is_old or job.number("capacity")):
        return chunk
    return scenario_values.capacity(job)


def _running(job: JobSettings, room: int) -> ScenarioValue[int]:
    """A request that speculates sends several tokens in a step, and so counts as several."""
    if requests := job.number("requests"):
        found = stated(max(1, requests // job.attention_dp), job, "requests")
    elif job.text("engine") == "vllm":
        found = assumed(_VLLM_REQUESTS, "vLLM's default")
    else:
        found = assumed(_SGLANG_REQUESTS, "SGLang goes by the free memory")
    count, comment = found.value, found.comment
    if (tokens := _tokens_per_request(job)).value > 1:
        count *= tokens.value
        comment += f", times {tokens.value} tokens each {tokens.comment}"
    if count > room:
        count, comment = room, f"{comment}, as far as a batch has room"
    return ScenarioValue(count, comment, found.is_assumed or tokens.is_assumed)


def _tokens_per_request(job: JobSettings) -> ScenarioValue[int]:
    """SGLang works out its draft tokens from the steps, if each step drafts one."""
    steps, tokens = job.number("draft_steps"), job.number("draft_tokens")
    if steps and job.number("draft_width") == 1 and tokens != steps + 1:
        return stated(steps + 1, job, "draft_steps")
    if tokens:
        return stated(tokens, job, "draft_tokens")
    if job.text("speculation").lower() not in ("", "none"):
        why = f"as is usual with {job.settings['speculation'].origin}"
        return ScenarioValue(_SGLANG_DRAFT_TOKENS, why, is_assumed=True)
    return stated(1 + (job.number("extra_tokens") or 0), job, "extra_tokens")


def _graphs(job: JobSettings, spec: BackendSpec, role: str) -> ScenarioValue[bool]:
    if job.text("eager") or job.text("graph_mode").lower() in ("none", "disabled"):
        return stated(False, job, "eager", "graph_mode")
    if job.text("optimization") == "0" and not job.text("graph_mode"):
        return stated(False, job, "optimization")
    if role == "prefill":
        return stated(False, job, "role")
    if role == "decode" and not spec.can_capture:
        return assumed(False, "epstress cannot capture this back end")
    if spec.uses_rdma and not spec.enforces_capacity(prefill=False):
        return ScenarioValue(False, "the engines capture no graph with this back end")
    return ScenarioValue(True, "the engine's default")


def _buckets(job: JobSettings, limits: Values, graphs: bool, ranks: int, room: int) -> Values:
    """Nothing, if the preset's buckets are those of the launch."""
    if not graphs:
        return {"graph_buckets": ScenarioValue([], "no batch is padded for a graph")}
    scheduler = Scheduler.model_validate({key: one.value for key, one in limits.items()})
    usual = list(scheduler.sized_for(ranks).buckets)
    # The engines round each size up, so that it divides among a group's ranks.
    group, largest = scheduler.attention_tp, job.number("graph_batch")
    tokens = _tokens_per_request(job).value if job.text("engine") == "sglang" else 1
    if listed := [int(size) * tokens for size in job.text("graph_sizes").split()]:
        sizes = listed
    elif largest:
        largest = min(largest * tokens, max([scheduler.max_num_seqs, *usual]))
        sizes = [*(size for size in usual if size < largest), largest]
    else:
        sizes = usual
    fitting = {size + -size % group for size in sizes if 0 < size <= room}
    buckets = sorted(fitting)[-_MAX_BUCKETS:] or [group]
    if buckets == usual:
        return {}
    if listed or largest:
        return {"graph_buckets": stated(buckets, job, "graph_sizes", "graph_batch")}
    return {"graph_buckets": assumed(buckets, "the engine's, as far as they fit the buffer")}


def _requests(job: JobSettings, role: str, chunk: int, running: int, groups: int) -> Values:
    """About as many requests as the job can take, so that batches are often but not always full."""
    prompt: ScenarioValue[Any] = prompt_lengths(job)
    # A lognormal's mean is about this many times its median.
    prefills = chunk / (1.65 * prompt.value["median"])
    output: ScenarioValue[Any] = assumed({"kind": "uniform", "max": 2 * _OUTPUT_TOKENS}, _UNSEEN)
    rate = min(running / _OUTPUT_TOKENS, prefills / 2)
    if role == "prefill":
        output, rate = stated(1, job, "role"), prefills
    per_step = float(f"{min(0.8 * rate * groups, _MAX_RATE):.2g}")
    return {"rate": assumed(per_step, "it keeps the job busy"), "prompt": prompt, "output": output}

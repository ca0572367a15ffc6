"""The job behind a log, as scenario values. Each says where it came from, or that it is assumed."""

import re
from dataclasses import dataclass
from typing import Generic, TypeVar

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.scenario.schema import MAX_TOKENS
from stress.scenario.topology import MAX_RANKS
from stress.triage.diagnosis import Case
from stress.triage.findings import Observation
from stress.triage.job import Job

T = TypeVar("T")

DEFAULT_CHUNK = 8192
DEFAULT_DECODE_BATCH = 128
_V1_NODES = (1, 2, 3, 4, 6, 8, 12, 16, 18, 20)
_PRESETS = (
    ("deepseek-r1", r"deepseek.?r1(?!.*distill)"),
    ("deepseek-v3", r"deepseek.?v3"),
    ("kimi-k2", r"kimi.?k2"),
    ("glm-5", r"glm.?5"),
    ("qwen3-235b", r"qwen3.*235b"),
)
_BACKEND_WORDS = (
    ("deepep-v2", r"NVLink barrier|Gin barrier|DeepEP (notify|hybrid|PP)|\(scale-|exception \("),
    (
        "deepep-ll",
        r"Warning: DeepEP|NIXL-EP|local_expert_idx|internode_ll|max_dispatch_tokens|low_latency",
    ),
    ("deepep", r"DeepEP|deep_ep|nvshmem|ibgda"),
)


@dataclass(frozen=True)
class Value(Generic[T]):
    value: T
    comment: str = ""


def assumed(value: T, why: str) -> Value[T]:
    return Value(value, f"assumed: {why}")


def stated(value: T, job: Job, *keys: str) -> Value[T]:
    origins = (job.settings[key].origin for key in keys if key in job.settings)
    return Value(value, f"from {next(origins, 'the log')}")


def backend(case: Case, failure: Observation) -> Value[str]:
    job = case.evidence.job
    for seen in case.diagnosis.evidence:
        if seen.kind in (Kind.EP_TIMEOUT, Kind.EP_ASSERTION, Kind.TRANSPORT_INIT):
            for name, words in _BACKEND_WORDS:
                if seen.relation != "hint" and re.search(words, seen.message, re.IGNORECASE):
                    return Value(name, f"from {seen.file}:{seen.line}")
    if Kind.GRAPH_CAPTURE is failure.kind or failure.phase is Phase.GRAPH_CAPTURE:
        return assumed("deepep-ll", "the failure needs a back end that can be captured")
    exchange = job.text("exchange") + job.text("deepep").replace("true", "deepep")
    if "deepep" in exchange:
        mode = exchange + job.text("deepep_mode")
        if "v2" in exchange:
            return stated("deepep-v2", job, "exchange")
        if "low_latency" in mode:
            return stated("deepep-ll", job, "deepep_mode", "exchange")
        if "normal" in mode or "high_throughput" in mode:
            return stated("deepep", job, "deepep_mode", "exchange")
        name = "deepep-ll" if failure.phase is Phase.DECODE else "deepep"
        return assumed(name, "the engine switches between DeepEP's modes")
    return assumed("nccl", "the log names no DeepEP mode")


def topology(case: Case, backend_name: str) -> tuple[Value[int], Value[int]]:
    """The nodes, and the ranks on each."""
    job, diagnosis = case.evidence.job, case.diagnosis
    seen = {observation.rank or 0 for observation in diagnosis.evidence}
    seen |= {rank for suspect in diagnosis.suspects for rank in suspect.ranks}
    seen |= {max(edge.rank, edge.awaited, edge.origin or 0) for edge in diagnosis.waits}
    least = max((rank for rank in (*seen, *diagnosis.reporters) if rank < MAX_RANKS), default=0) + 1
    size = assumed(case.graph.ranks_per_node, "the usual number of GPUs in a node")
    if job.ranks_per_node == size.value:
        size = stated(size.value, job, "local_dp", "nodes")
    # Only V1's cross-node dispatch words its timeout so.
    across = 1 + any("timeout (dispatch CPU)" in line.message for line in diagnosis.evidence)
    ranks = job.ranks
    for sighting in case.evidence.timeouts.values():
        fields = dict(sighting.timeout.fields)
        if "rdma" in fields or "ib" in fields or len(fields.get("scaleup", ())) == 2:
            size, across = Value(size.value, f"from {sighting.file}:{sighting.line}"), 2
        if len(fields.get("scaleout", ())) == 2 and least <= fields["scaleout"][1] * size.value:
            return Value(min(fields["scaleout"][1], MAX_RANKS // size.value), size.comment), size
    if ranks and least <= ranks <= MAX_RANKS and ranks > (across - 1) * size.value:
        origin = stated(ranks, job, "tp", "dp", "world").comment
        if ranks < size.value:
            return assumed(1, f"{ranks} ranks fit on one node"), Value(ranks, origin)
        if ranks % size.value == 0 and size.comment.startswith("assumed"):
            return assumed(ranks // size.value, f"{ranks} ranks, {origin}, on full nodes"), size
        if ranks % size.value == 0:
            return Value(ranks // size.value, origin), size
    if size.value > 128:
        size = assumed(8, "the usual number of GPUs in a node")
    if diagnosis.failure and diagnosis.failure.kind in (Kind.NETWORK_ERROR, Kind.TRANSPORT_INIT):
        across = 2
    nodes = max(across, -(-least // size.value))
    # Expert counts are powers of two, or three times one, and must divide among the ranks.
    allowed = (count for count in _V1_NODES if count >= nodes and count & (count - 1) == 0)
    nodes = next(allowed, nodes) if backend_name.startswith("deepep") else nodes
    nodes = min(nodes, MAX_RANKS // size.value)
    return assumed(nodes, "the fewest that fit the failure and the ranks in the log"), size


def preset(job: Job) -> Value[str]:
    model = job.text("model")
    for name, pattern in _PRESETS:
        if re.search(pattern, model.lower()):
            return stated(name, job, "model")
    why = f"there is no preset for {model[-80:]}" if model else "the log names no model"
    return assumed("deepseek-v3", why)


def capacity(job: Job) -> Value[int]:
    """Of the low-latency buffer."""
    if tokens := job.number("capacity"):
        return stated(min(tokens, MAX_TOKENS), job, "capacity")
    if job.text("engine") == "vllm":
        return assumed(256, "vLLM's default")
    return assumed(DEFAULT_DECODE_BATCH, "SGLang's default")


def tokens(job: Job, backend_name: str, phase: Phase) -> Value[int]:
    """The batch of a busy rank."""
    if backend_name == "deepep-ll" or phase is Phase.DECODE:
        limit = capacity(job).value if backend_name == "deepep-ll" else MAX_TOKENS
        batch = job.number("graph_batch") or job.number("requests")
        if batch and batch <= limit:
            return stated(batch, job, "graph_batch", "requests")
        return assumed(limit if limit < MAX_TOKENS else DEFAULT_DECODE_BATCH, "a full decode batch")
    chunk, length = job.number("chunk"), job.number("input_length")
    # SGLang's flag is for all DP ranks together.
    share = (job.number("dp") or 1) if job.text("dp_attention") else 1
    if chunk and job.settings["chunk"].per_rank:
        share = 1
    size = max(1, min((chunk or DEFAULT_CHUNK) // share, MAX_TOKENS))
    if chunk:
        return stated(size, job, "chunk")
    prompts = f" of the {length}-token prompts" if length else ""
    divided = f", over {share} DP ranks" if share > 1 else ""
    return assumed(size, f"a default prefill chunk{prompts}{divided}")

"""Chooses the scenario's back end, topology and model, from the job's settings and its failure."""

import re
from dataclasses import replace
from typing import Any

from stress.backends.registry import backend_spec
from stress.deployment import scenario_values
from stress.deployment.scenario_values import ScenarioValue, assumed, stated
from stress.deployment.settings import JobSettings
from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.scenario.model import Model
from stress.scenario.topology import MAX_RANKS
from stress.triage.decode.ep_timeouts import Library
from stress.triage.diagnose.diagnosis import TriageCase
from stress.triage.diagnose.findings import Observation
from stress.triage.reproduce.draft import plain

# The node counts that DeepEP V1 is compiled for and that divide every preset's experts.
_V1_NODES = (1, 2, 4, 8, 16)
_OWN_BACKEND = {Library.NCCL_EP: "nccl-ep", Library.ONE_SIDED: "flashinfer-one-sided"}
_NEAREST = {Library.UCCL_EP: "deepep", Library.DEEPGEMM: "deepep-v2"}
_BACKEND_WORDS = (
    ("deepep-v2", r"NVLink barrier|Gin |DeepEP (notify|hybrid|PP)|\(scale-|exception \("),
    (
        "deepep-ll",
        r"Warning: DeepEP|NIXL-EP|local_expert_idx|internode_ll|max_dispatch_tokens|low_latency",
    ),
    ("deepep", r"DeepEP|deep_ep|nvshmem|ibgda"),
)


def in_capture(failure: Observation) -> bool:
    return failure.kind is Kind.GRAPH_CAPTURE or failure.phase is Phase.GRAPH_CAPTURE


def model(job: JobSettings, backend_name: str, ranks: int) -> dict[str, ScenarioValue[Any]]:
    """The keys of `model`."""
    found = scenario_values.model(job)
    found["layers"] = assumed(4, "enough to reuse each buffer; raise it to run more")
    hidden, redundant = job.number("hidden"), job.number("redundant_experts")
    if hidden and hidden <= 2**16 and hidden % 128 == 0:
        found["hidden"] = stated(hidden, job, "hidden")
    if backend_spec(backend_name).uses_rdma:
        found["dtype"] = assumed("fp8", "engines dispatch in FP8")
    if redundant and redundant <= 2**13:
        found["redundant_experts"] = stated(redundant, job, "redundant_experts")
    elif spare := -Model.model_validate(plain(found)).num_experts % ranks:
        why = f"the fewest that divide the experts among {ranks} ranks"
        found["redundant_experts"] = assumed(spare, why)
    return found


def suspect(case: TriageCase, failure: Observation, ranks: int) -> ScenarioValue[int]:
    """The rank to aim at."""
    for named in case.diagnosis.suspects:
        if named.ranks[0] < ranks:
            return ScenarioValue(named.ranks[0], "the first suspect")
    for edge in case.diagnosis.waits:
        if edge.node_local and edge.awaited < ranks:
            return assumed(edge.awaited, "the awaited local rank, on the first node")
    for seen in case.diagnosis.evidence:
        if seen.kind is failure.kind and seen.rank is not None and seen.rank < ranks:
            return assumed(seen.rank, "there is no suspect, and this rank reported the failure")
    return assumed(ranks - 1, "the log names no rank")


def backend(case: TriageCase, failure: Observation) -> ScenarioValue[str]:
    job = case.evidence.job
    for line in case.evidence.timeouts.values():
        if name := _OWN_BACKEND.get(line.timeout.library):
            return ScenarioValue(name, f"from {line.file}:{line.line}")
        if name := _NEAREST.get(line.timeout.library):
            library = line.timeout.library
            return assumed(name, f"no back end runs {library}, and this one exchanges most like it")
    for seen in case.diagnosis.evidence:
        if seen.kind in (Kind.EP_TIMEOUT, Kind.EP_ASSERTION, Kind.TRANSPORT_INIT):
            for name, words in _BACKEND_WORDS:
                if seen.relation != "hint" and re.search(words, seen.message, re.IGNORECASE):
                    return ScenarioValue(name, f"from {seen.file}:{seen.line}")
    exchange = job.text("exchange") + job.text("deepep").replace("true", "deepep")
    if "one_sided" in exchange:
        return stated(_OWN_BACKEND[Library.ONE_SIDED], job, "exchange")
    if "deepep" in exchange:
        mode = exchange + job.text("deepep_mode")
        if "v2" in exchange:
            return stated("deepep-v2", job, "exchange")
        if "low_latency" in mode:
            return stated("deepep-ll", job, "deepep_mode", "exchange")
        if "normal" in mode or "high_throughput" in mode:
            return stated("deepep", job, "deepep_mode", "exchange")
        name = "deepep-ll" if failure.phase is Phase.DECODE or in_capture(failure) else "deepep"
        return assumed(name, "the engine switches between DeepEP's modes")
    return assumed("nccl", "the log names no DeepEP mode")


def topology(case: TriageCase, backend_name: str) -> tuple[ScenarioValue[int], ScenarioValue[int]]:
    """The number of nodes, and the number of ranks on each."""
    job, diagnosis = case.evidence.job, case.diagnosis
    seen = {observation.rank or 0 for observation in diagnosis.evidence}
    seen |= {rank for suspect in diagnosis.suspects for rank in suspect.ranks}
    seen |= {max(edge.rank, edge.awaited, edge.origin or 0) for edge in diagnosis.waits}
    least = (
        max(
            (
                rank
                for rank in (*seen, *diagnosis.reporters, *diagnosis.awaited)
                if rank < MAX_RANKS
            ),
            default=0,
        )
        + 1
    )
    size = assumed(case.waits.ranks_per_node, "the usual number of GPUs in a node")
    if job.ranks_per_node == size.value:
        size = stated(size.value, job, "local_dp", "nodes")
    # Only V1's cross-node dispatch words its timeout so.
    across = 1 + any("timeout (dispatch CPU)" in line.message for line in diagnosis.evidence)
    ranks = job.ranks
    for line in case.evidence.timeouts.values():
        fields = dict(line.timeout.fields)
        if "rdma" in fields or "ib" in fields or len(fields.get("scaleup", ())) == 2:
            size, across = ScenarioValue(size.value, f"from {line.file}:{line.line}"), 2
        if len(fields.get("scaleout", ())) == 2 and least <= fields["scaleout"][1] * size.value:
            return replace(size, value=min(fields["scaleout"][1], MAX_RANKS // size.value)), size
    if ranks and least <= ranks <= MAX_RANKS and ranks > (across - 1) * size.value:
        origin = stated(ranks, job, "tp", "dp", "world").comment
        if ranks < size.value:
            return assumed(1, f"{ranks} ranks fit on one node"), ScenarioValue(ranks, origin)
        if ranks % size.value == 0 and size.is_assumed:
            return assumed(ranks // size.value, f"{ranks} ranks, {origin}, on full nodes"), size
        if ranks % size.value == 0:
            return ScenarioValue(ranks // size.value, origin), size
    if size.value > 128:
        size = assumed(8, "the usual number of GPUs in a node")
    if diagnosis.failure and diagnosis.failure.kind in (Kind.NETWORK_ERROR, Kind.TRANSPORT_INIT):
        across = 2
    nodes = max(across, -(-least // size.value))
    allowed = (count for count in _V1_NODES if count >= nodes)
    nodes = next(allowed, nodes) if backend_spec(backend_name).uses_rdma else nodes
    nodes = min(nodes, MAX_RANKS // size.value)
    return assumed(nodes, "the fewest that fit the failure and the ranks in the log"), size

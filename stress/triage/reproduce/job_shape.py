"""Chooses the scenario's back end and topology, from the job's settings and its failure."""

import re
from dataclasses import replace

from stress.backends.registry import backend_spec
from stress.deployment.scenario_values import ScenarioValue, assumed, stated
from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.scenario.topology import MAX_RANKS
from stress.triage.diagnose.diagnosis import TriageCase
from stress.triage.diagnose.findings import Observation

# The node counts that DeepEP V1 is compiled for and that divide every preset's experts.
_V1_NODES = (1, 2, 4, 8, 16)
_BACKEND_WORDS = (
    ("deepep-v2", r"NVLink barrier|Gin barrier|DeepEP (notify|hybrid|PP)|\(scale-|exception \("),
    (
        "deepep-ll",
        r"Warning: DeepEP|NIXL-EP|local_expert_idx|internode_ll|max_dispatch_tokens|low_latency",
    ),
    ("deepep", r"DeepEP|deep_ep|nvshmem|ibgda"),
)


def backend(case: TriageCase, failure: Observation) -> ScenarioValue[str]:
    job = case.evidence.job
    for seen in case.diagnosis.evidence:
        if seen.kind in (Kind.EP_TIMEOUT, Kind.EP_ASSERTION, Kind.TRANSPORT_INIT):
            for name, words in _BACKEND_WORDS:
                if seen.relation != "hint" and re.search(words, seen.message, re.IGNORECASE):
                    return ScenarioValue(name, f"from {seen.file}:{seen.line}")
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


def topology(case: TriageCase, backend_name: str) -> tuple[ScenarioValue[int], ScenarioValue[int]]:
    """The number of nodes, and the number of ranks on each."""
    job, diagnosis = case.evidence.job, case.diagnosis
    seen = {observation.rank or 0 for observation in diagnosis.evidence}
    seen |= {rank for suspect in diagnosis.suspects for rank in suspect.ranks}
    seen |= {max(edge.rank, edge.awaited, edge.origin or 0) for edge in diagnosis.waits}
    least = max((rank for rank in (*seen, *diagnosis.reporters) if rank < MAX_RANKS), default=0) + 1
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

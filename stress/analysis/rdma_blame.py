"""Blames a link or a node for a failed run, from the RDMA probes that followed the failure."""

from dataclasses import replace

from stress.analysis.evidence import Blame, Evidence
from stress.analysis.links import MATERIAL_SHARE, ranks_on, some
from stress.analysis.rdma_findings import RdmaFinding, report_on
from stress.analysis.rdma_paths import PathState
from stress.kinds import CulpritKind


def with_rdma_probes(evidence: Evidence, culprit: Blame) -> Blame:
    """`culprit` is what the other evidence gave. If it stands, it is told what the probes saw."""
    if evidence.rdma is None:
        return culprit
    report = report_on(evidence.rdma, [f"node {node}" for node in range(evidence.nodes)])
    found = [one for one in report.findings if _could_stall(one, evidence)]
    rest = (report.summary, *some(report.gaps, 2))
    if not found:
        harmless = [f"too little to have caused this: {one.reason}" for one in report.findings]
        return replace(culprit, evidence=(*culprit.evidence, *some(harmless, 1), *rest))
    reasons = some([one.reason for one in found], 3)
    nodes = tuple(sorted({node for one in found for node in one.nodes}))
    ranks = tuple(ranks_on(evidence, nodes))
    places = {(one.kind, one.nodes) for one in found}
    if any(one.state.is_a_setting for one in found):
        reasons.append("a wrong GID or MTU is a setting to correct, and no fault of the hardware")
    elif len(places) > 1 and evidence.nodes > 2:
        reasons.append("no one link or node explains all of this")
    elif len(places) == 1 and found[0].kind is not CulpritKind.UNKNOWN:
        return Blame(kind=found[0].kind, ranks=ranks, nodes=nodes, evidence=(*reasons, *rest))
    elif evidence.nodes == 2:
        reasons.append("it may be either end's NIC")
        return Blame(kind=CulpritKind.LINK, ranks=ranks, nodes=nodes, evidence=(*reasons, *rest))
    else:
        reasons.append("the fault may be wider than the links that were measured")
    return Blame(kind=CulpritKind.UNKNOWN, suspects=ranks, evidence=(*reasons, *rest))


def _could_stall(finding: RdmaFinding, evidence: Evidence) -> bool:
    """A slow link must be so slow that the ranks' rows took a good part of the time they waited."""
    if finding.state is not PathState.SLOW or finding.bytes_per_s is None:
        return True
    return finding.bytes_per_s < (evidence.needed_bytes_per_s or 0.0) / MATERIAL_SHARE

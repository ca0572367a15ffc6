"""Builds the graph of who waited for whom from the EP kernels' timeout lines."""

import re
from collections.abc import Iterable, KeysView
from dataclasses import dataclass, field, replace

from stress.analysis.wait_graph import WaitGraph
from stress.kinds import FailureKind, Phase
from stress.triage.decode.ep_timeouts import V1_RANKS_PER_NODE, DecodedWait, GroupLayout
from stress.triage.decode.evidence import LogEvidence, TimeoutLine
from stress.triage.diagnose.findings import WaitEdge
from stress.triage.diagnose.global_ranks import GlobalRankResolver
from stress.triage.diagnose.separate_jobs import WaitReport, why_separate

# A family's other models, and pruned copies of these, have other counts.
_EXPERTS = ((r"kimi.?k2", 384), (r"qwen3-235b", 128), (r"deepseek-(?:r1|v3)", 256))
_INSIDE_A_NODE = re.compile(r"nvlinkbarrier|\(scale-up")
_GIN_SIGNAL = "ginsignaltimeout"
_ALTERED = re.compile(r"distill|prun|reap|slim|tiny|lite|mini|\d\d-?e(?:xperts?)?\b")


@dataclass
class EPWaits:
    ranks_per_node: int
    edges: list[WaitEdge] = field(default_factory=list)
    graph: WaitGraph = field(default_factory=lambda: WaitGraph(()))  # of the global `edges`
    reporters: set[int] = field(default_factory=set)
    # Whether V2's lines left their scale-up size out, so that `ranks_per_node` is a guess.
    guessed: bool = False
    # Why the lines seem to come from several jobs, such as a prefill and a decode server.
    separate_jobs: str | None = None
    # Whether V2's lines wait for an expert's count, and how many experts they were decoded with.
    by_expert: bool = False
    experts: int | None = None
    # Where each rank waits in the low-latency kernels.
    phases: dict[int, set[Phase]] = field(default_factory=dict)
    # Ranks whose kernel timed out in a wait inside their node, and named nobody.
    waiting_in_node: set[int] = field(default_factory=set)
    # Awaited ranks whose whole output is here, and shows that no kernel of theirs timed out.
    never_trapped: set[int] = field(default_factory=set)
    # What V2's Gin signal lines wait for, if the logs do not show what their numbers count.
    ranks_or_nodes: set[int] = field(default_factory=set)

    @property
    def awaited(self) -> KeysView[int]:
        return self.graph.waiters.keys()


def ep_waits(evidence: LogEvidence) -> EPWaits:
    lines = list(evidence.timeouts.values())
    layout, stated = _layout(evidence, lines)
    waits = EPWaits(layout.scale_up)
    ranks = evidence.job.certain_ranks
    one_node = ranks is not None and 1 < ranks <= layout.scale_up
    decoded = [(line, line.timeout.decode(replace(layout, printer=line.rank))) for line in lines]
    resolver = GlobalRankResolver(decoded, evidence, layout.scale_up, one_node)
    edges: dict[tuple[object, ...], WaitEdge] = {}
    reports = []
    for line, wait in decoded:
        if not stated and _depends_on_node_size(line, wait, layout):
            waits.guessed = True
        if _awaits_an_expert(line, layout):
            waits.by_expert = True
            waits.experts = layout.experts if wait.awaited is not None else waits.experts
        wait = resolver.placed(line, wait)
        if wait.printer is None:
            if line.timeout.head == _GIN_SIGNAL and len(fields := dict(line.timeout.fields)) > 1:
                waits.ranks_or_nodes.update(fields.get("signalidx", ()))
            continue
        if not wait.node_local:
            waits.reporters.add(wait.printer)
            if wait.awaited is None and _INSIDE_A_NODE.search(line.timeout.head):
                waits.waiting_in_node.add(wait.printer)
            where = (line.file, line.place, line.moment)
            reports.append(WaitReport(wait.printer, wait.awaited, *where))
            if line.timeout.head.endswith(("dispatchreceive", "combinereceive")):
                waits.phases.setdefault(wait.printer, set()).add(line.timeout.phase)
        # A receiver that waits for its own forwarder waits for whoever sends to that.
        awaited = wait.origin if wait.awaited == wait.printer else wait.awaited
        if awaited is not None and awaited != wait.printer:
            origin = None if wait.origin == awaited else wait.origin
            edge = WaitEdge(
                *(wait.printer, awaited, origin, wait.node_local),
                *(line.place or None, line.file, line.line),
            )
            node = (line.file, line.place) if wait.node_local else None
            edges.setdefault((wait.printer, awaited, origin, node), edge)
    waits.edges = [
        edge for edge in edges.values() if not _is_cut_short(edge, edges.values(), evidence)
    ]
    waits.graph = WaitGraph((e.rank, e.awaited) for e in waits.edges if not e.node_local)
    waits.separate_jobs = why_separate(reports, layout.scale_up if stated else None)
    waits.never_trapped = (waits.awaited & evidence.ranks_with_own_file) - waits.reporters
    for event in evidence.events.values():
        if (
            event.signature.name in ("ep_host_timeout", "ep_host_counters")
            and event.rank is not None
        ):
            waits.reporters.add(event.rank)
    return waits


def _is_cut_short(edge: WaitEdge, edges: Iterable[WaitEdge], evidence: LogEvidence) -> bool:
    """Whether the file ends in the first digits of a rank that other lines wait for."""
    if (edge.file, edge.line) not in evidence.open_ends:
        return False
    others = {str(other.awaited) for other in edges if other is not edge}
    digits = str(edge.awaited)
    return digits not in others and any(rank.startswith(digits) for rank in others)


def _depends_on_node_size(line: TimeoutLine, wait: DecodedWait, layout: GroupLayout) -> bool:
    return wait != line.timeout.decode(replace(layout, scale_up=64, printer=line.rank))


def _signals_count_ranks(evidence: LogEvidence, lines: list[TimeoutLine], size: int) -> bool:
    """Whether the Gin signal lines' printers are the ranks that then trapped, and so no nodes."""
    signals = [dict(line.timeout.fields) for line in lines if line.timeout.head == _GIN_SIGNAL]
    printers = {fields["rank"][0] for fields in signals if "rank" in fields}
    failed = (e for e in evidence.events.values() if e.kind is FailureKind.LAUNCH_FAILURE)
    trapped = {event.rank for event in failed if event.rank is not None}
    alone = len(signals) == len(lines)
    return alone and trapped <= printers and (len(trapped) > 1 or max(trapped, default=0) >= size)


def _awaits_an_expert(line: TimeoutLine, layout: GroupLayout) -> bool:
    timeout = line.timeout
    if timeout.head != "notifytimeout":
        return False
    return dict(timeout.fields).get("thread", (-1,))[0] >= (layout.ranks or layout.min_ranks)


def _layout(evidence: LogEvidence, lines: list[TimeoutLine]) -> tuple[GroupLayout, bool]:
    """The group's sizes from the lines that state them, and whether the node size is known."""
    job = evidence.job
    scale_up, ranks, hybrid, least = job.ranks_per_node, job.certain_ranks, False, 0
    for line in lines:
        head, fields = line.timeout.head, dict(line.timeout.fields)
        if "nvl" in fields and ("rdma" in fields or "ib" in fields):
            scale_up = V1_RANKS_PER_NODE
        elif len(fields.get("scaleup", ())) == 2 and 0 < fields["scaleup"][1] <= 128:
            scale_up = fields["scaleup"][1]
        if len(fields.get("rank", ())) == 2 and fields["rank"][1] > 0:
            ranks = fields["rank"][1]
        hybrid = hybrid or ("hybrid" in head and "scaleout" in fields) or "(scale-" in head
        least = max(least, fields.get("rank", (-1,))[0] + 1)
    scale_up = scale_up or _scale_up_by_file_names(evidence, lines)
    model = job.text("model").lower().rstrip("/")
    experts = next((count for name, count in _EXPERTS if re.search(name, model)), None)
    experts = None if _ALTERED.search(model.rpartition("/")[2]) else experts
    experts = experts and experts + (job.number("redundant_experts") or 0)
    size = scale_up or V1_RANKS_PER_NODE
    direct = _signals_count_ranks(evidence, lines, size)
    return GroupLayout(size, ranks, experts, least, hybrid, direct), scale_up is not None


def _scale_up_by_file_names(evidence: LogEvidence, lines: list[TimeoutLine]) -> int | None:
    """The node size, from the node and GPU in a V2 line and the rank in its file's name."""
    sizes = set()
    for line in lines:
        fields = dict(line.timeout.fields)
        node, gpu = (fields.get(name, (0,))[0] for name in ("scaleout", "scaleup"))
        if node > 0 and line.rank in evidence.ranks_with_own_file:
            sizes.add((line.rank - gpu) / node)
    size = sizes.pop() if len(sizes) == 1 else 0.0
    return int(size) if size > 1 and size.is_integer() else None

"""Who waited for whom in DeepEP, and where the chains end."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from stress.kinds import Phase
from stress.triage.apart import Report, why_apart
from stress.triage.cutoff import cut_off, lone_waiter
from stress.triage.deepep import V1_RANKS_PER_NODE, Layout
from stress.triage.evidence import Evidence, Sighting
from stress.triage.findings import Edge, Suspect, listed
from stress.triage.placing import Placer

MAX_SUSPECTS = 16
# A family's other models, and pruned copies of these, have other counts.
_EXPERTS = ((r"kimi.?k2", 384), (r"qwen3-235b", 128), (r"deepseek-(?:r1|v3)", 256))
_INSIDE_A_NODE = re.compile(r"nvlinkbarrier|\(scale-up")
_ALTERED = re.compile(r"distill|prun|reap|slim|tiny|lite|mini|\d\d-?e(?:xperts?)?\b")


@dataclass
class WaitGraph:
    ranks_per_node: int
    edges: list[Edge] = field(default_factory=list)
    reporters: set[int] = field(default_factory=set)
    # Whether V2's lines left their scale-up size out, so that `ranks_per_node` is a guess.
    guessed: bool = False
    # What shows several groups or runs, such as a prefill and a decode server.
    apart: str | None = None
    # Whether V2's lines wait for an expert's count, and how many experts they were decoded with.
    by_expert: bool = False
    experts: int | None = None
    # Where each rank waits in the low-latency kernels.
    phases: dict[int, set[Phase]] = field(default_factory=dict)
    # Ranks whose kernel timed out in a wait inside their node, and named nobody.
    waiting_in_node: set[int] = field(default_factory=set)
    # Awaited ranks whose whole output is here, and shows that no kernel of theirs timed out.
    never_trapped: set[int] = field(default_factory=set)

    @property
    def global_edges(self) -> list[Edge]:
        return [edge for edge in self.edges if not edge.node_local]

    @property
    def awaited(self) -> set[int]:
        return {edge.awaited for edge in self.global_edges}


def wait_graph(evidence: Evidence) -> WaitGraph:
    sightings = list(evidence.timeouts.values())
    layout, stated = _layout(evidence, sightings)
    graph = WaitGraph(layout.scale_up)
    ranks = evidence.job.certain_ranks
    one_node = ranks is not None and 1 < ranks <= layout.scale_up
    decoded = [(sighting, sighting.timeout.decode(layout)) for sighting in sightings]
    placer = Placer(decoded, evidence, layout.scale_up, one_node)
    edges: dict[tuple[object, ...], Edge] = {}
    reports = []
    for sighting, wait in decoded:
        if not stated and wait != sighting.timeout.decode(replace(layout, scale_up=64)):
            graph.guessed = True
        if _awaits_an_expert(sighting, layout):
            graph.by_expert = True
            graph.experts = layout.experts if wait.awaited is not None else graph.experts
        wait = placer.placed(sighting, wait)
        if wait.printer is None:
            continue
        if not wait.node_local:
            graph.reporters.add(wait.printer)
            if wait.awaited is None and _INSIDE_A_NODE.search(sighting.timeout.head):
                graph.waiting_in_node.add(wait.printer)
            where = (sighting.file, sighting.place, sighting.moment)
            reports.append(Report(wait.printer, wait.awaited, *where))
            if sighting.timeout.head.endswith(("dispatchreceive", "combinereceive")):
                graph.phases.setdefault(wait.printer, set()).add(sighting.timeout.phase)
        # A receiver that waits for its own forwarder waits for whoever sends to that.
        awaited = wait.origin if wait.awaited == wait.printer else wait.awaited
        if awaited is not None and awaited != wait.printer:
            origin = None if wait.origin == awaited else wait.origin
            edge = Edge(
                *(wait.printer, awaited, origin, wait.node_local),
                *(sighting.place or None, sighting.file, sighting.line),
            )
            node = (sighting.file, sighting.place) if wait.node_local else None
            edges.setdefault((wait.printer, awaited, origin, node), edge)
    graph.edges = list(edges.values())
    graph.apart = why_apart(reports, layout.scale_up if stated else None)
    graph.never_trapped = (graph.awaited & evidence.whole_ranks) - graph.reporters
    for event in evidence.events.values():
        if event.signature.name == "ep_host_timeout" and event.rank is not None:
            graph.reporters.add(event.rank)
    return graph


def _awaits_an_expert(sighting: Sighting, layout: Layout) -> bool:
    timeout = sighting.timeout
    if timeout.head != "notifytimeout":
        return False
    return dict(timeout.fields).get("thread", (-1,))[0] >= (layout.ranks or layout.min_ranks)


def _layout(evidence: Evidence, sightings: list[Sighting]) -> tuple[Layout, bool]:
    """What some lines say of the group stands for those that leave it out."""
    job = evidence.job
    scale_up, ranks, hybrid, least = job.ranks_per_node, job.certain_ranks, False, 0
    for sighting in sightings:
        head, fields = sighting.timeout.head, dict(sighting.timeout.fields)
        if "nvl" in fields and ("rdma" in fields or "ib" in fields):
            scale_up = V1_RANKS_PER_NODE
        elif len(fields.get("scaleup", ())) == 2 and 0 < fields["scaleup"][1] <= 128:
            scale_up = fields["scaleup"][1]
        if len(fields.get("rank", ())) == 2 and fields["rank"][1] > 0:
            ranks = fields["rank"][1]
        hybrid = hybrid or "hybrid" in head or "(scale-" in head
        least = max(least, fields.get("rank", (-1,))[0] + 1)
    scale_up = scale_up or _scale_up_by_file_names(evidence, sightings)
    model = job.text("model").lower().rstrip("/")
    experts = next((count for name, count in _EXPERTS if re.search(name, model)), None)
    experts = None if _ALTERED.search(model.rpartition("/")[2]) else experts
    experts = experts and experts + (job.number("redundant_experts") or 0)
    layout = Layout(scale_up or V1_RANKS_PER_NODE, ranks, experts, least, hybrid)
    return layout, scale_up is not None


def _scale_up_by_file_names(evidence: Evidence, sightings: list[Sighting]) -> int | None:
    """V2's lines give a node and a GPU. With the rank's own log, that gives the node's size."""
    sizes = set()
    for sighting in sightings:
        fields = dict(sighting.timeout.fields)
        node, gpu = (fields.get(name, (0,))[0] for name in ("scaleout", "scaleup"))
        if node > 0 and sighting.rank in evidence.whole_ranks:
            sizes.add((sighting.rank - gpu) / node)
    size = sizes.pop() if len(sizes) == 1 else 0.0
    return int(size) if size > 1 and size.is_integer() else None


def suspects(graph: WaitGraph, folded: bool) -> list[Suspect]:
    """The ends of the chains, by how many ranks wait behind each, after any node or rail."""
    size, edges = graph.ranks_per_node, graph.global_edges
    if not folded and (found := cut_off(edges, graph.phases, size)):
        return found[:MAX_SUSPECTS]
    if not folded and undecided(graph):
        return []
    waiters: dict[int, set[int]] = defaultdict(set)
    for edge in edges:
        waiters[edge.awaited].add(edge.rank)
    blocked = {edge.rank for edge in edges}
    # A silent forwarder may itself be waiting for the origin, without its line in this log.
    behind = {
        e.origin: e.awaited for e in edges if e.origin is not None and e.awaited not in blocked
    }
    remote = {edge.awaited for edge in edges if edge.rank // size != edge.awaited // size}
    # Those waits are for the whole node, so any neighbour that waits will hold such a rank up.
    held_nodes = {rank // size for rank in blocked}
    blocked |= {rank for rank in graph.waiting_in_node if rank // size in held_nodes}
    ends = sorted(set(waiters) - blocked, key=lambda rank: (-len(waiters[rank]), rank))
    reach = {rank: _behind(rank, waiters) for rank in ends[: 8 * MAX_SUSPECTS]}
    # One that timed out is a victim of someone unnamed, and a network path fails more often.
    ranked = sorted(reach, key=lambda r: (r in graph.reporters, -len(reach[r]), r not in remote, r))
    silent = [rank for rank in ends if rank not in graph.reporters]
    # Both rest on which ranks printed nothing, which Ray's folding hides.
    found = [] if folded else [*_node(silent, size), *_rail(edges, silent, size)]
    if found and (lone := lone_waiter(edges, size)) is not None:
        reason = "it alone waits for other nodes, so its own network path may have failed"
        found.append(Suspect("rank", [lone], reason, [lone // size]))
    quiet = "its own line may be one that Ray folded" if folded else "has no timeout line here"
    for rank in ranked:
        state = "timed out too, on a rank that it did not name"
        state = state if rank in graph.reporters else quiet
        path = "; or its network path" if rank in remote else ""
        reason = f"awaited by {listed('rank', reach[rank])}, and {state}{path}"
        found.append(Suspect("rank", [rank], reason, [rank // size]))
    for origin, forwarder in sorted(behind.items()):
        if origin not in reach and origin not in blocked:
            reason = f"sends the tokens that rank {forwarder} did not forward"
            found.append(Suspect("rank", [origin], reason, [origin // size]))
    return found[:MAX_SUSPECTS]


def undecided(graph: WaitGraph) -> str | None:
    """Why nobody is named, if one rank's word is all that there is against other nodes."""
    size, edges = graph.ranks_per_node, graph.global_edges
    lone = lone_waiter(edges, size)
    silent = graph.awaited - graph.reporters
    if lone is None or any(rank // size == lone // size for rank in silent):
        return None
    if max(Counter(rank // size for rank in silent).values(), default=0) < max(2, size // 2):
        return None
    return (
        f"Only rank {lone} waits for {listed('node', (rank // size for rank in silent))}. Either "
        "its own network path failed or the other side did: add the other ranks' logs."
    )


def _behind(rank: int, waiters: dict[int, set[int]]) -> set[int]:
    seen: set[int] = set()
    frontier = {rank}
    while frontier:
        frontier = {waiter for r in frontier for waiter in waiters.get(r, ())} - seen
        seen |= frontier
    return seen


def _node(silent: list[int], size: int) -> Iterable[Suspect]:
    nodes = {rank // size for rank in silent}
    if len(nodes) == 1 and len(silent) >= max(2, size // 2):
        reason = f"every chain ends there, at {len(silent)} of its {size} ranks"
        yield Suspect("node", sorted(silent), reason, sorted(nodes))


def _rail(edges: list[Edge], silent: list[int], size: int) -> Iterable[Suspect]:
    """The GPUs with one index, whose NICs share a switch. Waits across it alone point at it."""
    crossing = [edge for edge in edges if edge.rank // size != edge.awaited // size]
    awaited = {edge.awaited for edge in crossing}
    rails = {rank % size for rank in (*awaited, *silent)}
    # A chain that runs over several nodes to one silent rank is that rank's doing.
    if len(rails) == 1 and len(awaited) > 1 and len(silent) != 1:
        ranks = sorted(silent or awaited)
        reason = f"every wait between nodes is for GPU {min(rails)} of another node"
        yield Suspect("rail", ranks, reason, [rank // size for rank in ranks], min(rails))

"""The top of a run's page: whom the verdict names, in as few words as will do."""

from dataclasses import dataclass
from typing import Any

from stress.analysis.wording import counted, numbered
from stress.kinds import CulpritKind, Outcome, Verdict
from stress.report.summary import failure_lines, slow_links
from stress.report.view.run import Role, Run
from stress.report.view.waiting import Waiting

_MAX_MACHINES, _MAX_FLAGS = 4, 6


@dataclass(frozen=True)
class Headline:
    # blamed, suspected, slow, clean or open. It sets the colour.
    tone: str
    lead: str
    name: str
    # Where that is, or who may be.
    where: str = ""
    cause: str = ""
    evidence: tuple[str, ...] = ()


def headline(run: Run) -> Headline:
    document = run.document
    if run.failure:
        return _of_failure(run)
    if document["outcome"] == Outcome.NOT_STARTED:
        return Headline("open", "No result", "The run did not start", document["reason"])
    steps = counted(document["steps_completed"], "step")
    if document["outcome"] != Outcome.CLEAN:
        seen = tuple(f"{row['kind']}: {row['message']}" for row in run.observations[:3])
        cause = "Seen before that, and never examined:" if seen else ""
        return Headline("open", "No result", f"Cut short after {steps}", "", cause, seen)
    evidence = (*document["slow_evidence"], *document["load_evidence"])
    slow = [numbered("rank", document["stragglers"])] if document["stragglers"] else []
    if slow := [*slow, *slow_links(document)]:
        name = slow[0].partition(" (")[0] + (f" and {len(slow) - 1} more" if slow[1:] else "")
        where = _hosts(run, document["stragglers"]) or slow[0].partition(" (")[2].rstrip(")")
        return Headline("slow", "Slow", _capital(name), where, f"No failure in {steps}", evidence)
    if document["verdict"] != Verdict.PASS:
        return Headline("open", f"No failure in {steps}, but", _capital(document["reason"]))
    rows = f"{counted(document['checks']['rows'], 'row')} checked"
    if (every := document["checks"]["every"]) > 1:
        rows += f", in only 1 step of {every}"
    return Headline("clean", "No failure", f"Clean for {steps}", rows, "", evidence)


def _of_failure(run: Run) -> Headline:
    culprit, (cause, message, *_) = run.culprit, failure_lines(run.document)
    if run.document.get("injected"):
        cause = f"injected {cause}"
    kind, evidence = culprit["kind"], tuple(culprit["evidence"])
    if not any(message in line for line in evidence):
        evidence = (message, *evidence)
    if kind == CulpritKind.SOFTWARE:
        return Headline(
            "blamed", "Culprit", "Software", "Every rank and link is sound", cause, evidence
        )
    if kind not in (CulpritKind.RANK, CulpritKind.NODE, CulpritKind.LINK):
        suspects = culprit["suspects"]
        where = f"Suspected, not proved: {numbered('rank', suspects)}" if suspects else "No suspect"
        return Headline("suspected", "Culprit", "Unknown", where, cause, evidence)
    nodes = numbered("node", culprit["nodes"])
    machines = "; ".join(filter(None, map(_machine, culprit["machines"][:_MAX_MACHINES])))
    name = nodes
    if kind == CulpritKind.RANK:
        name = f"{numbered('rank', culprit['ranks'])} on {nodes}"
    elif kind == CulpritKind.LINK:
        name = "Link: " + " ↔ ".join(f"node {node}" for node in culprit["nodes"])
    return Headline("blamed", "Culprit", _capital(name), machines, cause, evidence)


def _machine(machine: dict[str, Any]) -> str:
    named = [("host", machine["host"]), ("Kubernetes node", machine["kubernetes_node"])]
    for noun, names in (("GPU", machine["gpu_uuids"]), ("NIC", machine["nics"])):
        named += [(noun, names[0])] if len(names) == 1 else []
    return ", ".join(f"{noun} {name}" for noun, name in named if name)


def _hosts(run: Run, ranks: list[int]) -> str:
    nodes = sorted({run.node_of(rank) for rank in ranks})
    hosts = dict.fromkeys(filter(None, map(run.host_of, nodes[:_MAX_MACHINES])))
    return f"on {numbered('node', nodes)}, host {', '.join(hosts)}" if nodes else ""


def _capital(text: str) -> str:
    """Not of a key such as require.hosts."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


def cluster_map(run: Run, waiting: Waiting) -> dict[str, Any]:
    """Every rank as a square, in its node's box."""
    states = [
        run.roles.get(rank) or ("waiting" if rank in waiting.inside else "")
        for rank in range(run.ranks)
    ]
    size = "large" if run.ranks <= 32 else "medium" if run.ranks <= 256 else "small"
    is_of_nodes = run.culprit.get("kind") in (CulpritKind.NODE, CulpritKind.LINK)
    whole_nodes = run.culprit["nodes"] if is_of_nodes else []
    flagged, nodes = {run.node_of(rank) for rank in run.roles}, []
    for node in range(run.nodes):
        ranks = [(rank, str(states[rank])) for rank in run.ranks_of(node)]
        named = [rank for rank, state in ranks if state in (Role.CULPRIT, Role.STRAGGLER)]
        blamed = node in whole_nodes
        # One square among a thousand needs pointing at.
        flag = f"node {node}" if blamed else numbered("rank", named) if named else ""
        nodes.append(
            {"node": node, "host": run.host_of(node), "ranks": ranks, "blamed": blamed}
            | {"flag": flag if size != "large" and len(flagged) <= _MAX_FLAGS else ""}
        )
    key = [(state, states.count(state)) for state in (*Role, "waiting") if state in states]
    return {"nodes": nodes, "size": size, "key": key, "columns": min(run.ranks_per_node, 8)}

"""The top of a run's page: whom the verdict names, in as few words as will do."""

from dataclasses import dataclass
from typing import Any

from stress.analysis.wording import counted, numbered
from stress.history.results.run import BlamedMachine, RunCulprit, RunFailure
from stress.kinds import CulpritKind, Outcome, Verdict
from stress.report.terminal.run import failure_lines, slow_links
from stress.report.view.run import RankRole, RunView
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


def headline(run: RunView) -> Headline:
    result = run.result
    if run.failure and run.culprit:
        return _of_failure(run, run.failure, run.culprit)
    if result.outcome == Outcome.NOT_STARTED:
        return Headline("open", "No result", "The run did not start", result.reason)
    steps = counted(result.steps_completed, "step")
    if result.server is not None:
        steps = counted(sum(result.server.requests.values()), "request")
    if result.outcome != Outcome.CLEAN:
        seen = tuple(f"{row['kind']}: {row['message']}" for row in run.observations[:3])
        cause = "Seen before that, and never examined:" if seen else ""
        return Headline("open", "No result", f"Cut short after {steps}", "", cause, seen)
    evidence = (*result.slow_evidence, *result.load_evidence)
    slow = slow_links(result)
    if stragglers := result.stragglers:
        slow.insert(0, (numbered("rank", stragglers), _hosts(run, stragglers)))
    if slow:
        name, where = slow[0]
        name += f" and {len(slow) - 1} more" if slow[1:] else ""
        return Headline("slow", "Slow", _capital(name), where, f"No failure in {steps}", evidence)
    if result.verdict != Verdict.PASS:
        return Headline("open", f"No failure in {steps}, but", _capital(result.reason))
    rows = f"{counted(result.checks.rows, 'row')} checked"
    if result.server is not None and result.server.canaries is not None:
        rows = f"{counted(result.server.canaries.checked, 'canary answer')} checked"
    if (every := result.checks.every) > 1:
        rows += f", in only 1 step of {every}"
    return Headline("clean", "No failure", f"Clean for {steps}", rows, "", evidence)


def _of_failure(run: RunView, failure: RunFailure, culprit: RunCulprit) -> Headline:
    cause, message = failure_lines(failure, [])
    if run.result.injected:
        cause = f"injected {cause}"
    kind, evidence = culprit.kind, tuple(culprit.evidence)
    if not any(message in line for line in evidence):
        evidence = (message, *evidence)
    if kind == CulpritKind.SOFTWARE:
        return Headline(
            "blamed", "Culprit", "Software", "Every rank and link is sound", cause, evidence
        )
    if kind not in (CulpritKind.RANK, CulpritKind.NODE, CulpritKind.LINK):
        suspects = culprit.suspects
        where = f"Suspected, not proved: {numbered('rank', suspects)}" if suspects else "No suspect"
        return Headline("suspected", "Culprit", "Unknown", where, cause, evidence)
    nodes = numbered("node", culprit.nodes)
    machines = "; ".join(filter(None, map(_machine, culprit.machines[:_MAX_MACHINES])))
    name = nodes
    if kind == CulpritKind.RANK:
        name = f"{numbered('rank', culprit.ranks)} on {nodes}"
    elif kind == CulpritKind.LINK:
        name = "Link: " + " ↔ ".join(f"node {node}" for node in culprit.nodes)
    return Headline("blamed", "Culprit", _capital(name), machines, cause, evidence)


def _machine(machine: BlamedMachine) -> str:
    named = [("host", machine.host), ("Kubernetes node", machine.kubernetes_node)]
    for noun, names in (("GPU", machine.gpu_uuids), ("NIC", machine.nics)):
        named += [(noun, names[0])] if len(names) == 1 else []
    return ", ".join(f"{noun} {name}" for noun, name in named if name)


def _hosts(run: RunView, ranks: list[int]) -> str:
    nodes = sorted({run.node_of(rank) for rank in ranks})
    hosts = dict.fromkeys(filter(None, map(run.host_of, nodes[:_MAX_MACHINES])))
    return f"on {numbered('node', nodes)}, host {', '.join(hosts)}" if nodes else ""


def _capital(text: str) -> str:
    """Capitalise the first word, unless it is a key such as require.hosts."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


def cluster_map(run: RunView, waiting: Waiting) -> dict[str, Any]:
    """Every rank as a square, in its node's box."""
    states = [
        run.roles.get(rank) or ("waiting" if rank in waiting.inside else "")
        for rank in range(run.ranks)
    ]
    size = "large" if run.ranks <= 32 else "medium" if run.ranks <= 256 else "small"
    whole_nodes = run.culprit.nodes if run.culprit and run.blames_a_node else run.link
    flagged, nodes = {run.node_of(rank) for rank in run.roles}, []
    for node in range(run.nodes):
        ranks = [(rank, str(states[rank])) for rank in run.ranks_of(node)]
        named = [rank for rank, state in ranks if state in (RankRole.CULPRIT, RankRole.STRAGGLER)]
        blamed = node in whole_nodes
        # One square among a thousand needs pointing at.
        flag = f"node {node}" if blamed else numbered("rank", named) if named else ""
        nodes.append(
            {"node": node, "host": run.host_of(node), "ranks": ranks, "blamed": blamed}
            | {"flag": flag if size != "large" and len(flagged) <= _MAX_FLAGS else ""}
        )
    key = [(state, states.count(state)) for state in (*RankRole, "waiting") if state in states]
    return {"nodes": nodes, "size": size, "key": key, "columns": min(run.ranks_per_node, 8)}

"""From logs to a `Diagnosis`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from stress.kinds import FailureKind, Phase
from stress.triage import notes, order, outcome, placing, replicas, waits, watchdog
from stress.triage.causes import likely_causes
from stress.triage.cutoff import cut_off
from stress.triage.evidence import Event, Evidence
from stress.triage.findings import Diagnosis, Observation, Suspect
from stress.triage.scan import scan
from stress.triage.signatures import Role
from stress.triage.sources import Log, find_sources
from stress.triage.waits import WaitGraph

_SAY_LITTLE = (Role.AFTERMATH, Role.WARNING, Role.HINT)
_OWN_FAULT = (Role.HARDWARE, Role.FAULT, Role.CRASH, Role.RELAY)


@dataclass(frozen=True)
class Case:
    """A diagnosis with what it was made from, which a scenario is also made from."""

    diagnosis: Diagnosis
    evidence: Evidence
    graph: WaitGraph


def triage(*logs: Log | Iterable[Log]) -> Diagnosis:
    """Find the first cause in log files, folders, streams, lists of these, or `-` for stdin.

    Raises `BadInput` if they cannot be read.
    """
    return examine(*logs).diagnosis


def examine(*logs: Log | Iterable[Log]) -> Case:
    evidence = scan(find_sources(logs))
    events = list(evidence.events.values())
    replicas.rank_workers(evidence)
    placing.rank_by_file_name(evidence)
    outcome.set_aside(events)
    graph = waits.wait_graph(evidence)
    first = order.first_cause(events, graph)
    observations = _observations(first, events)
    kinds = [seen.kind for seen in observations if seen.relation == "consequence"]
    by_nccl, compared, unsure = watchdog.compare(evidence)
    if apart := watchdog.apart(evidence):
        by_nccl, compared = [], []
        graph.apart = graph.apart if graph.edges else apart
    suspects = _suspects(first, events, evidence, graph, by_nccl) if first else []
    size = graph.ranks_per_node
    crosses_nodes = any(edge.rank // size != edge.awaited // size for edge in graph.edges)
    diagnosis = Diagnosis(
        failure=observations[0] if first else None,
        consequences=[kind for kind in dict.fromkeys(kinds) if kind is not FailureKind.UNKNOWN],
        reporters=sorted(graph.reporters),
        awaited=sorted(graph.awaited),
        waits=graph.edges,
        suspects=suspects,
        notes=[*notes.decode(first, events, evidence), *compared] if first else [],
        causes=likely_causes(first, crosses_nodes) if first else [],
        caveats=[*_caveats(first, events, evidence, graph), *(unsure if first else [])],
        evidence=observations,
        files=evidence.files,
    )
    return Case(diagnosis, evidence, graph)


def _observations(first: Event | None, events: list[Event]) -> list[Observation]:
    def observed(event: Event) -> Observation:
        relation: Literal["first", "same", "consequence", "mention", "hint"] = "consequence"
        if event is first:
            relation = "first"
        elif event.role in (Role.HINT, Role.WARNING):
            relation = "hint"
        elif event.mentioned:
            relation = "mention"
        elif first and event.kind is first.kind:
            relation = "same"
        elif first and (order.lead_s(event, first) or 0) > order.CLEAR_LEAD_S:
            relation = "hint"  # the job outlived it, and it follows from nothing later
        return Observation(
            kind=event.kind,
            phase=event.phase,
            signature=event.signature.name,
            rank=event.rank,
            file=event.file,
            line=event.line,
            message=event.message,
            count=event.count,
            relation=relation,
        )

    others = [observed(event) for event in events if event is not first]
    if first is None:
        return others
    # The first line of a failure seldom has the traceback. Another of its kind may.
    alike = [event for event in events if event.kind is first.kind and event.role is not Role.HINT]
    alike.sort(key=lambda event: (event is not first, event.mentioned))
    alike += [event for event in events if event.signature.name == "capture_failed"]
    phase = next((event.phase for event in alike if event.phase is not Phase.UNKNOWN), first.phase)
    return [replace(observed(first), phase=phase), *others]


def _suspects(
    first: Event, events: list[Event], evidence: Evidence, graph: WaitGraph, by_nccl: list[Suspect]
) -> list[Suspect]:
    found = []
    if first.role in _OWN_FAULT and not _may_be_a_victim(first, events, evidence, graph):
        alike = [e for e in events if e.kind is first.kind and e.role in _OWN_FAULT]
        ranks = {event.rank for event in alike if not event.mentioned}
        others = {event.rank for event in events if event.role is not Role.HINT} | graph.reporters
        # An error that several ranks hit is in the program, and an excerpt of one rank's lines
        # does not show that the others were spared.
        alone = len(ranks - {None}) == 1 and others - ranks - {None} and evidence.complete
        # A line with no rank is the same process's only if it comes from the same place.
        alone = alone and len({(e.file, e.place) for e in alike if not e.mentioned}) == 1
        alone = alone and not any(e.worker and e.rank is None for e in alike)
        if alone and first.rank is not None and not first.mentioned:
            reason = "it alone printed the first cause, and other ranks only its consequences"
            found.append(Suspect.rank(first.rank, reason))
    if first.role is Role.DEATH:
        # Other lines about a death carry the rank of whoever noticed it.
        summaries = (e for e in events if e.role is Role.DEATH and e.message.startswith("exitcode"))
        dead = {event.rank for event in summaries if event.rank is not None}
        if len(dead) == 1:
            found.append(Suspect.rank(dead.pop(), "torchrun saw a signal end it before the others"))
    # With lines left out, a rank that seems to end a chain may be in the middle of one.
    if not (evidence.overflowed or graph.apart):
        # Those that a collective misses may be the ones that are stuck in DeepEP.
        by_nccl = [suspect for suspect in by_nccl if suspect.ranks[0] not in graph.reporters]
        found += waits.suspects(graph, evidence.folded_by_ray) or by_nccl
    unique: dict[tuple[object, ...], Suspect] = {}
    for suspect in found:
        unique.setdefault((suspect.kind, *suspect.ranks), suspect)
    return list(unique.values())[: waits.MAX_SUSPECTS]


def _may_be_a_victim(
    first: Event, events: list[Event], evidence: Evidence, graph: WaitGraph
) -> bool:
    """A rank gets these errors by waiting for another, or by receiving or reading from it."""
    if first.signature.name in ("size_mismatch", "nccl_truncated"):
        return True
    if first.role is not Role.RELAY or first.rank in graph.awaited:
        return False
    job = evidence.job
    in_use = job.text("deepep") or "deepep" in job.text("exchange")
    exchanges = (Phase.DISPATCH, Phase.COMBINE)
    seen = any(e.kind is FailureKind.EP_TIMEOUT or e.phase in exchanges for e in events)
    return bool(in_use or seen) or first.signature.name == "peer_memory"


def _caveats(
    first: Event | None, events: list[Event], evidence: Evidence, graph: WaitGraph
) -> Iterator[str]:
    yield from (f"Not read, or only in part: {problem}." for problem in evidence.unread[:20])
    if len(evidence.unread) > 20:
        yield f"{len(evidence.unread) - 20} more files were not read."
    if first is None:
        if evidence.size_bytes == 0:
            yield "The input is empty."
        else:
            yield "No known failure message is here. A hang prints none until a timeout expires."
        if any(event.signature.name == "asked_to_stop" for event in events):
            yield "The job was told to stop. The log does not say by whom: see the pod's events."
        return
    if evidence.folded_by_ray:
        yield (
            "Ray folded lines that differ only in their numbers (`repeated Nx`), so a rank's "
            "silence proves nothing. Set RAY_DEDUP_LOGS=0, or triage Ray's per-worker log files."
        )
    if evidence.job.ambiguous:
        yield "The logs describe servers of different sizes. A scenario takes the first one's."
    if evidence.overflowed:
        yield "There are too many distinct messages to keep, so no chain of waits was followed."
    if evidence.unplaced_workers:
        yield (
            "vLLM's TP index starts at 0 in each DP replica, and the logs do not show some "
            "workers' replica or the TP size, so their lines have no rank. Add each node's command."
        )
    yield from _about_first(first, events)
    yield from _about_waits(first, graph, evidence.folded_by_ray)


def _about_first(first: Event, events: list[Event]) -> Iterator[str]:
    if first.mentioned:
        yield "The first cause is taken from prose or source code: no printed line shows it."
    elif first.signature.name in ("nccl_system", "nccl_error", "nccl_cuda_error"):
        yield "This is only NCCL's error code. With NCCL_DEBUG=WARN it prints the reason."
    elif first.role in (Role.AFTERMATH, Role.PEER_LOST):
        yield "This message follows another process's failure, and that one is not in the log."
    elif first.role is Role.WARNING:
        yield "This is only a warning, and the log does not show that the job failed by it."
    elif first.role is Role.FRAMED:
        yield "This message is not a known one: its kind comes from the code that printed it."
    elif first.role is Role.STRAY:
        yield "The log does not show that this exception ended a worker."
    rivals = [e for e in events if e.kind is not first.kind and not e.mentioned]
    rivals = [event for event in rivals if event.role not in _SAY_LITTLE]
    leads = [order.lead_s(first, event) for event in rivals]
    if any(lead is not None and abs(lead) > order.STALE_S for lead in leads):
        yield "The failures are over half an hour apart, so they may be separate incidents."
    for event, lead in zip(rivals, leads, strict=True):
        if lead is None and event.file != first.file and event.role is first.role:
            yield (f"No times tell whether this or the {event.kind} in {event.file} came first.")
            break


def _about_waits(first: Event, graph: WaitGraph, folded: bool) -> Iterator[str]:
    if any(edge.node_local for edge in graph.edges):
        yield (
            "Some lines number ranks within a node and do not say which node, so they are left "
            "out of the reporters, the awaited ranks and the suspects."
        )
    if graph.experts:
        yield f"The model's name is taken to mean {graph.experts} experts, split evenly by rank."
    elif graph.by_expert:
        yield "Some lines may wait for an expert. Its rank needs the numbers of experts and ranks."
    if graph.guessed:
        yield f"The lines do not give the ranks per node. {graph.ranks_per_node} is assumed."
    if graph.apart:
        yield (
            f"{graph.apart}, so these may be several groups or runs and no chain was followed. "
            "Triage each server's logs, and each run, by themselves."
        )
    elif not folded and cut_off(graph.global_edges, graph.phases, graph.ranks_per_node):
        yield "The waits do not show whether the suspect was late or its network path failed."
    elif not folded and (undecided := waits.undecided(graph)):
        yield undecided
    elif graph.awaited - graph.reporters:
        yield "An awaited rank with no line here may be waiting too: add the other nodes' logs."
    elif graph.awaited and graph.awaited <= {edge.rank for edge in graph.global_edges}:
        yield "The waits form a cycle, so no one rank ends the chain."
    elif first.kind is FailureKind.EP_TIMEOUT and not graph.edges:
        yield "These timeouts do not say whom they waited for."

"""From evidence to the first cause and the culprit. A run and its stored folder both use this."""

import itertools
from dataclasses import dataclass, replace

from stress.analysis.blame import blame
from stress.analysis.evidence import Blame, Evidence
from stress.analysis.first_cause import TIMEOUTS, first_cause, trapped_while_waiting
from stress.analysis.links import blame_links
from stress.analysis.neighbours import in_side_traffic
from stress.analysis.pauses import lost_nodes
from stress.analysis.rdma_blame import with_rdma_probes
from stress.analysis.server.blame import conclude_server
from stress.history.records import FailureRow
from stress.kinds import CulpritKind
from stress.softnic.counters import Counters


@dataclass(frozen=True, kw_only=True)
class Conclusion:
    first: FailureRow
    # Which of the evidence's observations that is.
    index: int
    culprit: Blame
    # With a soft NIC: whom the evidence of a real cluster would have named.
    culprit_without_queues: Blame | None = None


def conclude(evidence: Evidence) -> Conclusion:
    if evidence.server is not None:
        index, first, culprit = conclude_server(evidence, evidence.server)
        return Conclusion(first=first, index=index, culprit=culprit)
    first = first_cause(evidence)
    index, culprit = evidence.observations.index(first), blame(evidence, first)
    if links_may_tell(evidence, culprit):
        culprit = with_rdma_probes(evidence, _by_the_links(evidence, first) or culprit)
    timed_out = first.kind in TIMEOUTS or trapped_while_waiting(evidence, first)
    if timed_out and culprit.kind is not CulpritKind.RANK:
        culprit = replace(culprit, evidence=(*culprit.evidence, *in_side_traffic(evidence)))
    without_queues = None if evidence.nic is None else _without_queues(evidence, first)
    if first.source == "watchdog" and culprit.kind is CulpritKind.RANK:
        # The victims may be a call ahead or behind. The stall is where the culprit is.
        position = min(evidence.statuses[rank].position for rank in culprit.ranks)
        place = evidence.schedule.place(position)
        first = replace(first, phase=place.phase, step=place.step, layer=place.layer)
    return Conclusion(
        first=first, index=index, culprit=culprit, culprit_without_queues=without_queues
    )


def links_may_tell(evidence: Evidence, culprit: Blame) -> bool:
    """Whether probes and wait edges can add anything. A soft NIC's counters leave them nothing."""
    return culprit.kind is CulpritKind.UNKNOWN and not (evidence.silent_nodes or evidence.nic)


def _by_the_links(evidence: Evidence, first: FailureRow) -> Blame | None:
    if evidence.needed_bytes_per_s is None:
        return None
    links = itertools.permutations(range(evidence.nodes), 2)
    culprit = blame_links(evidence, first, dict.fromkeys(links, evidence.needed_bytes_per_s))
    if evidence.later_observations and (culprit is None or culprit.kind is CulpritKind.UNKNOWN):
        return _by_the_timeout_lines(evidence, first) or culprit
    return culprit


def _without_queues(evidence: Evidence, first: FailureRow) -> Blame:
    assert evidence.nic is not None
    ports = Counters(ports=evidence.nic.ports, after_failure_s=evidence.nic.after_failure_s)
    evidence = replace(evidence, nic=ports)
    culprit = blame(evidence, first)
    if culprit.kind is not CulpritKind.UNKNOWN or lost_nodes(evidence, first):
        return culprit
    return _by_the_timeout_lines(evidence, first) or culprit


def _by_the_timeout_lines(evidence: Evidence, first: FailureRow) -> Blame | None:
    """The library says whom each rank awaited only when it times out, which may be much later."""
    observations = evidence.observations + evidence.later_observations
    return blame_links(replace(evidence, observations=observations), first, {})

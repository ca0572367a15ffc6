"""What the soft NIC's counters show of the links: which are bad, or that all are sound."""

from collections.abc import Iterator

from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import TIMEOUTS, trapped_while_waiting
from stress.analysis.links import LinkFinding
from stress.analysis.wording import counted
from stress.history.records import FailureRow
from stress.softnic.counters import QueueCounters, Spell

# A spell explains a timeout if it took this share of the time for which the job stood still.
# `rdma_schedule` holds a request for at most a quarter of a deadline.
_EXPLAINS = 1 / 2


def damage(evidence: Evidence) -> list[LinkFinding]:
    """Requests that were lost or altered. Any error of any rank may follow from one."""
    found = []
    for queue in _queues(evidence):
        if lost := queue.sent - queue.received:
            said = f"{counted(queue.sent, 'request')} completed, and {lost:,} never arrived"
            found.append(_on(evidence, queue, said))
        elif queue.altered:
            found.append(_on(evidence, queue, "what arrived is not what was sent"))
    return found


def blockages(evidence: Evidence, first: FailureRow) -> list[LinkFinding]:
    """What stood still when the job did: queue pairs, or with no counters of theirs, ports."""
    if evidence.nic is None or not is_a_timeout(evidence, first):
        return []
    if evidence.nic.queues is None:
        return list(_unanswered_ports(evidence))
    return [
        _on(evidence, queue, f"a request waited for {queue.blocked.seconds:.1f} s")
        for queue in _queues(evidence)
        if _explains(evidence, queue.blocked) and queue.malformed is None
    ]


def why_sound(evidence: Evidence, first: FailureRow) -> str | None:
    """What clears every link, if anything does. Ask only if there is no damage or blockage."""
    if evidence.nic is None or evidence.nic.queues is None:
        return None
    quiet = Spell(seconds=evidence.nic.quiet_s)
    if is_a_timeout(evidence, first) and not _explains(evidence, quiet):
        # Requests were still flowing, so the job may only have been slow.
        return None
    requests = sum(queue.sent for queue in _queues(evidence))
    return f"the soft NIC delivered {counted(requests, 'request')} intact, and kept none waiting"


def nic_had_paused(evidence: Evidence, first: FailureRow) -> bool:
    """Whether the soft NIC's own process stood still for long enough to have caused the failure."""
    nic = evidence.nic
    return nic is not None and is_a_timeout(evidence, first) and _explains(evidence, *nic.pauses)


def is_a_timeout(evidence: Evidence, first: FailureRow) -> bool:
    return first.kind in TIMEOUTS or trapped_while_waiting(evidence, first)


def _queues(evidence: Evidence) -> tuple[QueueCounters, ...]:
    return (evidence.nic and evidence.nic.queues) or ()


def _explains(evidence: Evidence, *spells: Spell) -> bool:
    """Only what came before the failure counts: kernels that trap stop the GPU for seconds."""
    assert evidence.nic is not None
    idle_s = min((s.idle_s for s in evidence.first_statuses if not s.done), default=0.0)
    standstill = Spell(seconds=idle_s, ago_s=evidence.nic.after_failure_s)
    return sum(spell.overlap_s(standstill) for spell in spells) >= _EXPLAINS * idle_s > 0


def _unanswered_ports(evidence: Evidence) -> Iterator[LinkFinding]:
    """A port does not say who fails to answer, unless only one other node can be meant."""
    assert evidence.nic is not None
    ports = [port for port in evidence.nic.ports if _explains(evidence, port.unanswered)]
    nodes = {evidence.node_of(port.rank) for port in ports}
    ends = nodes if evidence.nodes > 2 else {0, 1}
    for node in sorted(nodes) if len(ends) == 2 else ():
        (other,) = ends - {node}
        yield LinkFinding(
            node, other, f"the ports of node {node} resend packets, and get no answer"
        )


def _on(evidence: Evidence, queue: QueueCounters, said: str) -> LinkFinding:
    ranks = queue.source, queue.target
    reason = f"queue pair {queue.qp} from rank {queue.source} to rank {queue.target}: {said}"
    return LinkFinding(
        evidence.node_of(queue.source), evidence.node_of(queue.target), reason, ranks
    )

"""Which links are bad, and whether that is the fault of a link or of a node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from stress.analysis.evidence import Blame, Evidence, NetworkPath
from stress.analysis.first_cause import TIMEOUTS
from stress.analysis.wording import counted, numbered
from stress.history.records import FailureRow
from stress.kinds import CulpritKind, FailureKind
from stress.machine.probe import Probe
from stress.markers import position as at

# The failures that a bad link can cause.
NETWORK_KINDS = (*TIMEOUTS, FailureKind.NETWORK_ERROR, FailureKind.TRANSPORT_INIT)
# A slow path has less than this share of the usual rate...
SLOW_SHARE = 1 / 8
# ...and its bytes take at least this share of the time that the ranks waited.
MATERIAL_SHARE = 1 / 4
# With two nodes there is no other link to go by. The usual rate is then this share of the rate
# from a node to itself.
OF_LOOPBACK = 1 / 8
MIN_RETRANSMITTED, MIN_LOSS = 3, 0.02
MIN_UNANSWERED = 2

Pair = tuple[int, int]


@dataclass(frozen=True)
class LinkFinding:
    """Something wrong on the way from one node to another."""

    source: int
    target: int
    reason: str
    # The sender and the receiver, if it is known for two ranks.
    ranks: tuple[int, ...] = ()

    @property
    def link(self) -> Pair:
        return min(self.source, self.target), max(self.source, self.target)


def bad_paths(
    paths: Sequence[NetworkPath], needed: Mapping[Pair, float]
) -> dict[NetworkPath, LinkFinding]:
    """`needed`: from node to node, the bytes per second that would have kept the ranks busy."""
    usual = _usual_rate(paths)
    found = {}
    for path in paths:
        ends = path.source, path.target
        slow_below = min(usual * SLOW_SHARE, needed.get(ends, 0.0) / MATERIAL_SHARE)
        # A busy host spoils a probe now and then. A bad link spoils every one.
        flaws = [_flaw(probe, slow_below, usual) for probe in telling_probes(path)]
        reason = flaws[-1] if flaws and all(flaws) else None
        if reason is None and path.unanswered >= MIN_UNANSWERED:
            reason = f"a rank's connection has had no answer to {path.unanswered} retransmissions"
        if reason and path.source != path.target:
            way = f"node {path.source} to node {path.target} ({' to '.join(path.addresses)})"
            found[path] = LinkFinding(*ends, f"{way}: {reason}")
    return found


def telling_probes(path: NetworkPath) -> list[Probe]:
    """A probe that got no rate and saw no flaw neither accuses its path nor clears it."""
    return [p for p in path.probes if p.bytes_per_s is not None or _flaw(p, 0.0, 0.0)]


def _usual_rate(paths: Sequence[NetworkPath]) -> float:
    rates: dict[bool, list[float]] = {True: [], False: []}
    for path in paths:
        best = max((probe.bytes_per_s or 0.0 for probe in path.probes), default=0.0)
        rates[path.source == path.target] += [best] if best else []
    # One bad node among three spoils two thirds of the paths, so the median will not do.
    between = sorted(rates[False]) or [0.0]
    return max(between[len(between) * 3 // 4], OF_LOOPBACK * min(rates[True], default=0.0))


def _flaw(probe: Probe, slow_below: float, usual: float) -> str | None:
    if probe.reachable is False:
        return "a probe got no answer"
    if probe.retransmitted >= max(MIN_RETRANSMITTED, MIN_LOSS * probe.segments):
        return f"a probe had to resend {probe.retransmitted} of {probe.segments} segments"
    if probe.bytes_per_s is not None and probe.bytes_per_s < slow_below:
        return f"a probe got {probe.bytes_per_s / 1e6:.3g} MB/s, against {usual / 1e6:,.0f} MB/s"
    return None


def blame_links(
    evidence: Evidence, first: FailureRow, needed: Mapping[Pair, float]
) -> Blame | None:
    """For a failure that no rank is to blame for. None if no link shows anything either."""
    if first.kind not in NETWORK_KINDS:
        return None
    probed = list(bad_paths(evidence.paths, needed).values())
    lost = list(_lost_messages(evidence))
    # Counters say what is missing, and probes say how far the damage goes.
    findings = probed or lost
    if not findings:
        return None
    links = {finding.link for finding in probed}
    missing = some([finding.reason for finding in lost if finding.link in links], 1)
    culprit = name_links(evidence, findings, bool(probed), *missing)
    return _unless_wider(evidence, culprit, {finding.link for finding in findings})


def _unless_wider(evidence: Evidence, culprit: Blame, bad: set[Pair]) -> Blame:
    """A link is named only if both its ends have a sound link, and a node if the others have."""
    links: dict[Pair, bool] = {}
    for path in evidence.paths:
        link = min(path.source, path.target), max(path.source, path.target)
        if path.source != path.target and link not in bad:
            links[link] = links.get(link, True) and bool(telling_probes(path))
    unmeasured = sorted(link for link, measured in links.items() if not measured)
    if not unmeasured or culprit.kind is CulpritKind.UNKNOWN:
        return culprit
    cleared = {node for link, measured in links.items() if measured for node in link}
    may_be_wider = (
        not cleared.issuperset(culprit.nodes) if culprit.kind is CulpritKind.LINK else not cleared
    )
    (gap,) = some([f"no probe got a rate between {numbered('node', n)}" for n in unmeasured], 1)
    # The last sentence says that no other link is bad, which is not known.
    reasons = (*culprit.evidence[:-1], gap)
    if not may_be_wider:
        return replace(culprit, evidence=reasons)
    suspects = ranks_on(evidence, [node for link in bad for node in link])
    wider = "so the fault may be wider than the links that were measured"
    return Blame(kind=CulpritKind.UNKNOWN, suspects=tuple(suspects), evidence=(*reasons, wider))


def name_links(
    evidence: Evidence, findings: Sequence[LinkFinding], measured: bool, *more_reasons: str
) -> Blame:
    """Findings are `measured` on each link itself, or else follow from who waits for whom."""
    links = {finding.link for finding in findings}
    reasons = [*some([finding.reason for finding in findings], 3), *more_reasons]
    nodes = sorted({node for link in links for node in link})
    ranks = sorted({rank for f in findings for rank in f.ranks}) or ranks_on(evidence, nodes)
    if len(links) == 1 and len(nodes) == 2:
        rest = "no other link shows a fault" if evidence.nodes > 2 else "it may be either end's NIC"
        return _culprit(CulpritKind.LINK, ranks, nodes, *reasons, rest)
    node = _common_node(evidence, findings, measured)
    if node is not None:
        rest = f"every link of node {node} is bad, and no other link is"
        return _culprit(CulpritKind.NODE, ranks_on(evidence, [node]), [node], *reasons, rest)
    inside = any(a == b for a, b in links)
    rest = "that is inside a node" if inside else "no one link or node explains all of this"
    return Blame(kind=CulpritKind.UNKNOWN, suspects=tuple(ranks), evidence=(*reasons, rest))


def _common_node(evidence: Evidence, findings: Sequence[LinkFinding], measured: bool) -> int | None:
    links = {finding.link for finding in findings}
    for node in set.intersection(*map(set, links)):
        whole = {node, *(end for link in links for end in link)} == set(range(evidence.nodes))
        # Messages can queue behind one that is missing, so a node that only fails to receive may
        # be the victim of a single link.
        sends = measured or any(finding.source == node for finding in findings)
        if evidence.nodes > 2 and whole and sends and (node, node) not in links:
            return node
    return None


def _lost_messages(evidence: Evidence) -> Iterator[LinkFinding]:
    """The wait edges whose far end had done its part. The other waits follow from these."""
    if evidence.counted_waits is None:
        yield from _overtaken_waits(evidence)
        return
    for wait in evidence.counted_waits:
        # Ranks that are moving again are counted at different moments.
        stands_still = wait.idle_s >= evidence.first_statuses[wait.rank].idle_s > 0.2
        if wait.sent > wait.received and stands_still:
            said = f"has sent it {counted(wait.sent, 'message')}, and {wait.received:,} arrived"
            yield _edge(evidence, wait.peer, wait.rank, said)


def _overtaken_waits(evidence: Evidence) -> Iterator[LinkFinding]:
    """With no counters, a peer has done its part if it has left the call."""
    statuses = evidence.statuses
    edges = {(row.rank, peer): row for row in evidence.observations for peer in row.awaited}
    for rank, peer in edges:
        if rank is None or peer >= len(statuses) or evidence.schedule.microbatches > 1:
            continue
        here, there = statuses[rank].position, statuses[peer].position
        if evidence.schedule.waits(here) and at.stage_of(here) is at.Stage.STEPS and there > here:
            yield _edge(evidence, peer, rank, f"has already left {at.place_of(here)}")


def _edge(evidence: Evidence, sender: int, receiver: int, said: str) -> LinkFinding:
    reason = f"rank {receiver} awaits rank {sender}, which {said}"
    return LinkFinding(
        evidence.node_of(sender), evidence.node_of(receiver), reason, (sender, receiver)
    )


def ranks_on(evidence: Evidence, nodes: Sequence[int]) -> list[int]:
    return [s.rank for s in evidence.statuses if evidence.node_of(s.rank) in nodes]


def some(reasons: list[str], most: int) -> list[str]:
    more = len(reasons) - most
    return reasons if more <= 0 else [*reasons[: most - 1], f"{reasons[most - 1]} ({more} more)"]


def _culprit(kind: CulpritKind, ranks: list[int], nodes: list[int], *reasons: str) -> Blame:
    return Blame(kind=kind, ranks=tuple(ranks), nodes=tuple(nodes), evidence=reasons)

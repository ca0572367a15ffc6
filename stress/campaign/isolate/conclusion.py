"""From `isolate`'s trials and RDMA probes to the nodes and links to drain."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stress.analysis.rdma_findings import RdmaFinding
from stress.campaign.isolate.search import (
    BAD,
    MIN_PARTNERS,
    Group,
    GroupTrial,
    Health,
    by_group,
    good_in_a_pair,
    health,
    slowdowns,
)
from stress.kinds import CulpritKind, Verdict


@dataclass(frozen=True)
class HostFinding:
    kind: str
    """`node` or `link`."""
    hosts: Group
    reason: str


@dataclass(frozen=True)
class IsolationConclusion:
    verdict: Verdict
    reason: str
    drain: list[HostFinding]
    suspects: list[HostFinding]
    """Seen to be bad, but not repeatably, or with nothing good to hold it against."""
    untested: list[HostFinding]
    pairs_tested: int
    pairs_possible: int


def conclude(
    hosts: Sequence[str],
    trials: Sequence[GroupTrial],
    slow_factor: float,
    finished: bool = True,
    probed: Sequence[RdmaFinding] = (),
) -> IsolationConclusion:
    states = health(trials, slow_factor)
    ratios = slowdowns(trials)
    seen = {g: _seen(states[g], tries, ratios) for g, tries in by_group(trials).items()}
    nodes = _bad_nodes(hosts, states, seen)
    blamed = {finding.hosts[0] for finding in nodes}
    known_good = good_in_a_pair(states)
    links, suspects, untested = [], [], []
    for group, state in states.items():
        if state is Health.GOOD or not blamed.isdisjoint(group):
            continue
        finding = HostFinding("link" if len(group) == 2 else "node", group, seen[group])
        if state is Health.UNTESTED:
            untested.append(finding)
        elif state in BAD and len(group) == 2 and known_good.issuperset(group):
            links.append(
                HostFinding("link", group, f"{seen[group]}; each end is good with another")
            )
        else:
            suspects.append(finding)
    tested = sum(len(g) == 2 and state is not Health.UNTESTED for g, state in states.items())
    possible = math.comb(len(hosts), 2)
    drain, suspects = _with_probes(hosts, [*nodes, *links], suspects, probed)
    if not drain and any(finding.state.is_a_setting for finding in probed):
        verdict, reason = Verdict.FAIL, "a GID or an MTU is wrong: correct it, and drain nothing"
    elif drain or suspects:
        verdict, reason = Verdict.FAIL, _explain(drain, states)
    elif untested or not finished:
        verdict = Verdict.INCONCLUSIVE
        reason = untested[0].reason if finished else "stopped before the last round"
    elif outlier := _far_ahead(ratios, slow_factor):
        verdict, reason = Verdict.INCONCLUSIVE, outlier
    elif not tested:
        verdict, reason = (
            Verdict.INCONCLUSIVE,
            "one node is good alone, and there is no pair to try",
        )
    else:
        verdict = Verdict.PASS
        reason = f"every node is good alone, and so are {tested} of {possible} pairs"
        reason += ", which is all that were tried" if tested < possible else ""
        if len(hosts) < 3:
            reason += "; it takes three nodes to tell whether a link is slow"
    return IsolationConclusion(verdict, reason, drain, suspects, untested, tested, possible)


def _with_probes(
    hosts: Sequence[str],
    drain: list[HostFinding],
    suspects: list[HostFinding],
    probed: Sequence[RdmaFinding],
) -> tuple[list[HostFinding], list[HostFinding]]:
    """A probe can add a culprit, or show that a setting is to blame. It clears no failed trial."""
    found = {finding.hosts: finding for finding in (*drain, *suspects)}
    to_drain = {finding.hosts for finding in drain}
    misconfigured, broken = set(), set()
    for finding in probed:
        group = tuple(hosts[node] for node in finding.nodes)
        if earlier := found.get(group):
            found[group] = replace(earlier, reason=f"{earlier.reason}; {finding.reason}")
        else:
            found[group] = HostFinding("link" if len(group) == 2 else "node", group, finding.reason)
        if finding.state.is_a_setting:
            misconfigured.add(group)
        elif finding.kind is not CulpritKind.UNKNOWN:
            broken.add(group)
    to_drain = broken | {
        group
        for group in to_drain
        if not any({*group} <= {*other} or {*other} <= {*group} for other in misconfigured)
    }
    # A link of a node that is to be drained needs no line of its own.
    kept = [
        finding
        for group, finding in sorted(found.items(), key=lambda item: len(item[0]))
        if len(group) == 1 or to_drain.isdisjoint((host,) for host in group)
    ]
    return [f for f in kept if f.hosts in to_drain], [f for f in kept if f.hosts not in to_drain]


def _far_ahead(ratios: dict[GroupTrial, float], slow_factor: float) -> str | None:
    """A doubt if one group is far faster than most, because the others may then all be slow."""
    best = min(ratios, key=ratios.__getitem__, default=None)
    # One quick trial is never confirmed, so it must stand out further than a slow one.
    if best is None or ratios[best] * slow_factor**2 >= 1:
        return None
    return (
        f"{' + '.join(best.hosts)} ran {1 / ratios[best]:.1f} times as fast as most, "
        "so the others may all be slow"
    )


def _seen(state: Health, tries: list[GroupTrial], ratios: dict[GroupTrial, float]) -> str:
    if state is Health.SLOW:
        ratio = statistics.median(ratios[trial] for trial in tries if trial in ratios)
        return f"steps took {ratio:.1f} times as long as elsewhere, in {len(tries)} tries"
    if failures := [trial for trial in tries if trial.passed is False]:
        return f"failed {len(failures)} of {len(tries)} tries: {failures[0].reason}"
    return next((trial.reason for trial in tries if trial.passed is None), "slow, but unconfirmed")


def _bad_nodes(
    hosts: Sequence[str], states: dict[Group, Health], seen: dict[Group, str]
) -> list[HostFinding]:
    """A workload that fails everywhere says nothing against any node."""
    works_alone = any(states.get((host,)) is Health.GOOD for host in hosts)
    known_good = good_in_a_pair(states)
    found = []
    for host in hosts:
        pairs = [g for g, state in states.items() if len(g) == 2 and host in g and state in BAD]
        with_good_partner = [pair for pair in pairs if not known_good.isdisjoint(pair)]
        if states.get((host,)) in BAD and works_alone:
            found.append(HostFinding("node", (host,), f"alone, {seen[host,]}"))
        elif host not in known_good and len(with_good_partner) >= MIN_PARTNERS:
            reason = (
                f"bad with {len(pairs)} partners and good with none; {seen[with_good_partner[0]]}"
            )
            found.append(HostFinding("node", (host,), reason))
    return found


def _explain(drain: list[HostFinding], states: dict[Group, Health]) -> str:
    if drain:
        counts = {kind: sum(one.kind == kind for one in drain) for kind in ("node", "link")}
        return "drain " + " and ".join(f"{n} {k}{'s' * (n > 1)}" for k, n in counts.items() if n)
    for size, where in ((1, "on every node alone"), (2, "on every pair")):
        found = [state for group, state in states.items() if len(group) == size]
        if len(found) > 1 and all(state is Health.FAILED for state in found):
            return f"it fails {where}: suspect the image, the settings or what all nodes share"
    return "there were failures, but they do not single out a node or a link"

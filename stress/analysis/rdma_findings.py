"""From the probed RDMA paths to the ports and links that are at fault, and what was not cleared."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stress.analysis.rdma_paths import Assessment, PathState, RdmaPath, RdmaSurvey, assess, gbps
from stress.analysis.wording import counted
from stress.kinds import CulpritKind

# A port is at fault if it is bad with this many others, each of which works with a third.
_MIN_PARTNERS = 2
_MAX_NAMED = 4
# A port that answers at all is free of these.
_SILENT = (PathState.DEAD, PathState.WRONG_GID)
_LABELS = {PathState.WRONG_GID: "wrong GID", PathState.WRONG_MTU: "wrong MTU"}

# A node, and the name of one of its ports.
Port = tuple[int, str]
Link = frozenset[Port]
_Seen = tuple[RdmaPath, Assessment]


@dataclass(frozen=True, kw_only=True)
class RdmaFinding:
    # `node`, `link`, or `unknown` if either end or the way between them may be at fault.
    kind: CulpritKind
    nodes: tuple[int, ...]
    state: PathState
    reason: str
    # The best rate of the slowest path behind it, if it finished a transfer.
    bytes_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class FabricReport:
    findings: list[RdmaFinding]
    # How many paths are sound, and a sentence with their figures.
    cleared: int
    summary: str
    # What was not cleared although nothing was found, and why.
    gaps: list[str]


def report_on(survey: RdmaSurvey, names: Sequence[str]) -> FabricReport:
    """`names` has what to call each node."""
    seen = list(zip(survey.paths, assess(survey.paths), strict=True))
    return FabricReport(
        findings=list(_findings(seen, names)),
        cleared=sum(one.state is PathState.SOUND for _, one in seen),
        summary=_summary(survey, seen),
        gaps=list(_gaps(survey, seen, names)),
    )


def _findings(seen: Sequence[_Seen], names: Sequence[str]) -> Iterator[RdmaFinding]:
    links: defaultdict[Link, list[_Seen]] = defaultdict(list)
    for path, assessment in seen:
        links[frozenset(_ports(path))].append((path, assessment))
    bad = {link: found for link, both in links.items() if (found := _bad(both))}
    good = [(link, both) for link, both in links.items() if link not in bad]
    sound = {port for link, both in good if _any(both, PathState.SOUND) for port in link}
    answering = sound | {p for link, both in good if _any(both, PathState.REACHABLE) for p in link}
    down = {
        port
        for path, _ in seen
        for port, end in zip(_ports(path), path.ends, strict=True)
        if not end.active
    }
    # For each bad link, the ends that are free of its fault with another partner.
    cleared = {
        link: link & (answering if found[0][1].state in _SILENT else sound)
        for link, found in bad.items()
    }
    own_links: defaultdict[Port, list[Link]] = defaultdict(list)
    for link in bad:
        for port in link:
            own_links[port].append(link)
    explained: set[Link] = set()
    for port, own in sorted(own_links.items()):
        partners = sum(cleared[link] == link - {port} for link in own)
        if port in down or (partners >= _MIN_PARTNERS and all(port not in cleared[k] for k in own)):
            explained.update(own)
            rest = f"; that port is bad with {len(own)} others, and good with none"
            found = [one for link in own for one in bad[link]]
            yield _finding(CulpritKind.NODE, [port], found, names, "" if port in down else rest)
    for link, found in bad.items():
        if link in explained:
            continue
        if cleared[link] == link:
            yield _finding(CulpritKind.LINK, link, found, names, "; each port is good with another")
        else:
            yield _finding(CulpritKind.UNKNOWN, link, found, names, "")


def _ports(path: RdmaPath) -> tuple[Port, Port]:
    return (path.source, path.ends[0].port), (path.target, path.ends[1].port)


def _bad(seen: Sequence[_Seen]) -> list[_Seen]:
    """Loss comes first: it also loses the other direction's acknowledgements, and slows that."""
    found = [(path, one) for path, one in seen if one.state.is_bad]
    return sorted(found, key=lambda pair: pair[1].state is PathState.SLOW)


def _any(seen: Sequence[_Seen], state: PathState) -> bool:
    """Whether one direction is in this state, and no probe of the other has cast a doubt."""
    states = {one.state for _, one in seen}
    doubts = (one.wanted and path.tried(one.wanted) for path, one in seen)
    return state in states and not any(doubts)


def _finding(
    kind: CulpritKind,
    ports: Link | Sequence[Port],
    found: Sequence[_Seen],
    names: Sequence[str],
    rest: str,
) -> RdmaFinding:
    path, first = found[0]
    label = _LABELS.get(first.state, f"{first.state}")
    return RdmaFinding(
        kind=kind,
        nodes=tuple(sorted(node for node, _ in ports)),
        state=first.state,
        reason=f"{label}, from {_way(path, names)}: {first.reason}{rest}",
        bytes_per_s=min((path.bytes_per_s or 0.0 for path, _ in found)) or None,
    )


def _way(path: RdmaPath, names: Sequence[str]) -> str:
    return " to ".join(f"{names[node]} ({port})" for node, port in _ports(path))


def _summary(survey: RdmaSurvey, seen: Sequence[_Seen]) -> str:
    followed = sorted({name for settings in survey.settings.values() for name in settings})
    said = "the RDMA probe" + (f", which followed {' and '.join(followed)}," if followed else "")
    sound = [path for path, one in seen if one.state is PathState.SOUND]
    if not sound:
        return f"{said} cleared no path"
    said += f" cleared {len(sound):,} of {counted(survey.paths_in_use, 'path')}"
    rates = [path.bytes_per_s or 0.0 for path in sound]
    said += f": {gbps(statistics.median(rates))} in the median and at least {gbps(min(rates))}"
    if trips_s := [trip_s for path in sound if (trip_s := path.round_trip_s)]:
        said += f", with round trips of up to {max(trips_s) * 1e6:,.1f} us"
    return said


def _gaps(survey: RdmaSurvey, seen: Sequence[_Seen], names: Sequence[str]) -> Iterator[str]:
    nodes = defaultdict(list)
    for node, why in sorted(survey.gaps.items()):
        nodes[why].append(names[node])
    for why, named in nodes.items():
        more = f" and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
        yield f"RDMA was not probed on {', '.join(named[:_MAX_NAMED])}{more}: {why}"
    # If one direction of a link is bad, the other has no need of a verdict.
    bad = {frozenset(_ports(path)) for path, one in seen if one.state.is_bad}
    unsound = ((path, one) for path, one in seen if one.state is not PathState.SOUND)
    if open_cases := [(path, one) for path, one in unsound if frozenset(_ports(path)) not in bad]:
        path, one = open_cases[0]
        yield (
            f"nothing is settled for {counted(len(open_cases), 'RDMA path')}, "
            f"such as {_way(path, names)}: {one.reason}"
        )
    if left := survey.paths_in_use - len(seen):
        yield f"there was no time to probe {counted(left, 'RDMA path')}"

"""Detects timeouts that come from several servers or runs, whose waits must not be chained."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from stress.triage.decode.evidence import PrintTime
from stress.triage.read.lines import Timestamp

ANOTHER_RUN_S = 1800
_HOUR_S, _MAX_ZONE_HOURS = 3600, 14
_LONGEST_TIMEOUT_S = 1120  # SGLang's builds of DeepEP V1 wait for 1,000 s, and then take a while
_FEWEST_RANKS_PER_NODE = 4
_SERVER = re.compile("prefill|decode")


@dataclass(frozen=True)
class WaitReport:
    """A line in which `rank` says what it is stuck on: a peer, or a collective's number."""

    rank: int
    stuck_on: int | None
    file: str
    place: str = ""
    moment: PrintTime | None = None


def why_separate(reports: list[WaitReport], ranks_per_node: int | None) -> str | None:
    """A sentence that says why `reports` seem to come from several jobs, or None."""
    hosted = [report for report in reports if report.place]
    if len({(r.rank, r.place) for r in hosted}) > len({report.rank for report in hosted}):
        return "One rank number appears on several hosts"
    for names in ({r.file for r in reports}, {r.place for r in hosted}):
        if len({frozenset(_SERVER.findall(name.lower())) for name in names} - {frozenset()}) > 1:
            return "The timeouts are in logs named for a prefill and for a decode server"
    if _far_apart([report for report in reports if report.moment]):
        return "The timeouts are over half an hour apart"
    size = min(ranks_per_node or _FEWEST_RANKS_PER_NODE, 8)
    if _contradict(reports, lambda r: (r.file, r.moment.starts if r.moment else 0), size):
        return "One node's ranks wait for different things in different files, or across a restart"
    if _contradict(hosted, lambda report: report.place, size):
        return "One node's ranks appear on several hosts"
    return None


def is_about_whole_hours(gap_s: int) -> bool:
    """Whether two times of one failure, on clocks in different zones, can be this far apart."""
    return abs(gap_s - round(gap_s / _HOUR_S) * _HOUR_S) < _LONGEST_TIMEOUT_S


def _contradict(
    reports: list[WaitReport], part_of: Callable[[WaitReport], Hashable], size: int
) -> bool:
    """Whether two parts, such as files, give different accounts of one node.

    Copies, excerpts and one file for each rank do not.
    """
    of_rank: dict[int, dict[Hashable, set[int]]] = defaultdict(lambda: defaultdict(set))
    of_node: dict[int, dict[Hashable, set[int]]] = defaultdict(lambda: defaultdict(set))
    of_part: dict[Hashable, set[int]] = defaultdict(set)
    for report in reports:
        if report.stuck_on is not None:
            part = part_of(report)
            of_rank[report.rank][part].add(report.stuck_on)
            of_node[report.rank // size][part].add(report.rank)
            of_part[part].add(report.stuck_on)
    if len({frozenset(waits) for waits in of_part.values()}) < 2:
        return False  # apart or together, they give the same answer
    shared = (parts for parts in of_node.values() if max(map(len, parts.values())) > 1)
    return not all(_one_holds_all(parts.values()) for parts in (*of_rank.values(), *shared))


def _one_holds_all(sets: Iterable[set[int]]) -> bool:
    *others, largest = sorted(sets, key=len)
    return all(other <= largest for other in others)


def _far_apart(reports: list[WaitReport]) -> bool:
    """Whether one timeout had been printed long before another can have been."""
    ends: dict[Hashable, Timestamp] = {}
    starts: dict[Hashable, Timestamp] = {}
    for report in reports:
        if report.moment and (after := report.moment.after):
            clock = (report.file, report.place, after.zoned)
            if clock not in ends or after.lead_over(ends[clock]) > 0:
                ends[clock] = after
        if report.moment and (before := report.moment.before):
            clock = (report.file, report.place, before.zoned)
            if clock not in starts or before.lead_over(starts[clock]) < 0:
                starts[clock] = before
    return any(
        _is_a_gap(end, start, one_clock=clock == other or (end.zoned and start.zoned))
        for clock, end in list(ends.items())[:256]
        for other, start in list(starts.items())[:256]
    )


def _is_a_gap(end: Timestamp, start: Timestamp, one_clock: bool) -> bool:
    gap_s = end.lead_over(start)
    hours = round(gap_s / _HOUR_S)
    zones = hours <= _MAX_ZONE_HOURS and is_about_whole_hours(gap_s)
    return gap_s > ANOTHER_RUN_S and (one_clock or not zones)

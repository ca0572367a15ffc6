"""Turns the ranks that DeepEP prints, which may count within a node, into global ranks."""

import re
from collections import defaultdict
from dataclasses import replace

from stress.triage.decode.ep_timeouts import DecodedWait, GroupLayout
from stress.triage.decode.evidence import LogEvidence, TimeoutLine

_Source = tuple[str, str]  # a file, and the pod or host that a prefix names
_OF_ONE_RANK = re.compile(r"(?:^|/)rank-(\d{1,3})\.log(?:\.\w{2,3})?$")


def rank_by_file_name(evidence: LogEvidence) -> None:
    """Gives the lines of `rank-N.log` the rank N. A run stores each rank's output that way.

    People also give that name to a node's log, so this is skipped if a file shows other ranks.
    """
    named = {file: int(found[1]) for file in evidence.files if (found := _OF_ONE_RANK.search(file))}
    printers: dict[str, set[int | None]] = defaultdict(set)
    for line in evidence.timeouts.values():
        printers[line.file].add(line.timeout.decode(GroupLayout()).printer)
    shared = {file for file, ranks in printers.items() if len(ranks - {None}) > 1}
    shared |= {e.file for e in evidence.events.values() if e.rank not in (None, named.get(e.file))}
    if not named or shared & set(named):
        return
    evidence.ranks_with_own_file = set(named.values())
    for event in evidence.events.values():
        event.rank = named.get(event.file, event.rank)
    for key, line in evidence.timeouts.items():
        evidence.timeouts[key] = replace(line, rank=named.get(line.file, line.rank))


class GlobalRankResolver:
    def __init__(
        self,
        lines: list[tuple[TimeoutLine, DecodedWait]],
        evidence: LogEvidence,
        size: int,
        one_node: bool,
    ) -> None:
        self._size, self._one_node = size, one_node
        self._behind_prefix: dict[tuple[_Source, int | None], set[int]] = defaultdict(set)
        self._local: dict[_Source, set[int]] = defaultdict(set)
        self._global: dict[_Source, set[int]] = defaultdict(set)
        for line, wait in lines:
            if wait.printer is not None:
                source = (line.file, line.place)
                self._behind_prefix[source, line.rank].add(wait.printer)
                (self._local if wait.node_local else self._global)[source].add(wait.printer)
        for event in evidence.events.values():
            if event.rank is not None and event.signature.name != "ep_kernel_timeout":
                self._global[event.file, event.place].add(event.rank)
        self._firsts = {source: self._first_of(source) for source in self._local}

    def placed(self, line: TimeoutLine, wait: DecodedWait) -> DecodedWait:
        """`wait` in global ranks, or as it is where the logs do not show its node."""
        first = self._first_rank(line, wait)
        if first is None:
            return wait
        ranks = (wait.printer, wait.awaited, wait.origin)
        printer, awaited, origin = (None if rank is None else rank + first for rank in ranks)
        return DecodedWait(printer, awaited, origin)

    def _first_rank(self, line: TimeoutLine, wait: DecodedWait) -> int | None:
        if wait.printer is None:
            return None
        source, rank = (line.file, line.place), line.rank
        # A launcher that starts one task on each node numbers nodes, not ranks.
        if rank is not None and len(self._behind_prefix[source, rank]) == 1:
            first = rank - wait.printer
            if first >= 0 and first % self._size == 0:
                return first
        if not wait.node_local:
            return None
        return 0 if self._one_node else self._firsts[source]

    def _first_of(self, source: _Source) -> int | None:
        """The first rank of the node that wrote this output, if its other lines show that.

        A rank that times out then traps. Unless each one is seen again under a global rank, some of
        the lines may be another node's.
        """
        ranks, printers = self._global[source], self._local[source]
        nodes = {rank // self._size for rank in ranks}
        if len(nodes) == 1 and len(printers) > 1 and printers <= {r % self._size for r in ranks}:
            return min(nodes) * self._size
        return None

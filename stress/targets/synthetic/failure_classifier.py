"""Turns what a rank printed, raised and died of into observations of the contract's kinds."""

import collections
import re
import signal
from typing import Any

from stress.analysis.exception_origin import origin_in
from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.markers.position import Place
from stress.scenario.schema import Scenario
from stress.triage.decode.rank_output import (
    awaited_ranks,
    classify_line,
    classify_text,
    is_deepep_assertion,
)

# Libraries also print alarming lines that they recover from. After these, none goes on.
FATAL_WHEN_PRINTED = (
    FailureKind.EP_TIMEOUT,
    FailureKind.EP_ASSERTION,
    FailureKind.DEVICE_ASSERT,
    FailureKind.COLLECTIVE_TIMEOUT,
)
_RAIL_TIMEOUT, _RAIL_AWAITS = "epstress rail timeout:", re.compile(r"awaited rank (\d+)")
_BATCH_MISMATCH, _OPERATION = "BatchMismatch: ", re.compile(r" \[operation ([\w.]+)\]$")
_MAX_LINES_KEPT = 32
_MAX_MESSAGE_CHARACTERS = 1000
_LAST_WORDS_LINES, _LAST_WORDS_S = 200, 10.0


class FailureClassifier:
    def __init__(self, scenario: Scenario, rank: int) -> None:
        self._scenario = scenario
        self._rank = rank
        self._told: set[tuple[FailureKind, tuple[int, ...]]] = set()
        self._last_words: collections.deque[tuple[float, str]]
        self._last_words = collections.deque(maxlen=_LAST_WORDS_LINES)
        self.observations: list[FailureRow] = []

    def printed(self, line: str, place: Place, time_s: float) -> None:
        """Every thread of a kernel prints its timeout, so one line is kept for each peer."""
        line = line[:_MAX_MESSAGE_CHARACTERS]
        self._last_words.append((time_s, line))
        kind = classify_line(line)
        if kind not in FATAL_WHEN_PRINTED or len(self._told) >= _MAX_LINES_KEPT:
            return
        topology = self._scenario.topology
        awaited = awaited_ranks(
            line,
            self._rank,
            self._scenario.backend_info.nvlink_ranks(self._scenario),
            num_ranks=topology.ranks,
            num_experts=self._scenario.model.physical_experts,
        )
        if (kind, tuple(awaited)) not in self._told:
            self._told.add((kind, tuple(awaited)))
            self.add("output", place, time_s, kind=kind, message=line.strip(), awaited=awaited)

    def raised(self, text: str, summary: str, place: Place, time_s: float) -> None:
        kind = classify_line(summary) or classify_text(text) or FailureKind.UNKNOWN
        if kind is FailureKind.UNKNOWN:
            kind = classify_text(text) or kind
        awaited = [int(rank) for rank in _RAIL_AWAITS.findall(summary)]
        if _RAIL_TIMEOUT in summary:
            kind = FailureKind.COLLECTIVE_TIMEOUT
        if summary.startswith(_BATCH_MISMATCH):
            kind = FailureKind.DP_BATCH_MISMATCH
        message, *operation = _OPERATION.split(summary)[:2]
        if kind is FailureKind.UNKNOWN and (origin := origin_in(text)):
            # Its words do not say what failed, so its place has to.
            kind = FailureKind.EP_ASSERTION if is_deepep_assertion(summary, origin) else kind
            message = f"{message[: _MAX_MESSAGE_CHARACTERS - len(f' {origin}')]} {origin}"
        found = {"awaited": awaited, "operation": operation[0] if operation else None}
        self.add("exception", place, time_s, kind=kind, message=message, **found)

    def exited(self, code: int, place: Place, time_s: float) -> None:
        how = f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
        kind, message = FailureKind.PROCESS_DIED, f"rank {self._rank} {how}"
        # No library sends SIGKILL to explain itself.
        if code != -signal.SIGKILL:
            lines = [line for when_s, line in self._last_words if time_s - when_s < _LAST_WORDS_S]
            cause = classify_text("\n".join(lines))
            said = next((line for line in lines if classify_line(line) is cause), None)
            if cause not in (None, FailureKind.UNKNOWN) and cause and said:
                kind, message = cause, f"{message} after: {said.strip()}"
        self.add("exit", place, time_s, kind=kind, message=message)

    def add(self, source: str, place: Place, time_s: float, **fields: Any) -> None:
        fields = {"phase": place.phase, "step": place.step, "layer": place.layer, **fields}
        fields["kind"] = FailureKind(fields["kind"])
        fields["message"] = fields["message"][:_MAX_MESSAGE_CHARACTERS]
        node = self._scenario.topology.node_of(self._rank)
        row = FailureRow(rank=self._rank, node=node, source=source, time_s=time_s, **fields)
        self.observations.append(row)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

"""The result of triage. The field names are those of `--json`."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from stress.kinds import FailureKind, Phase

FORMAT = 1

# The signature of a stall that pasted stack dumps suggest, but cannot prove.
PASTED_STACKS = "pasted_stacks"


@dataclass(frozen=True)
class Observation:
    """A line of the log. The same process printed `count` lines like it."""

    kind: FailureKind
    phase: Phase
    signature: str
    rank: int | None
    file: str
    line: int
    message: str
    count: int
    # `mention`: only talked about. `hint`: healthy runs print it too, or the job outlived it.
    relation: Literal["first", "same", "consequence", "mention", "hint"]


@dataclass(frozen=True)
class WaitEdge:
    """`rank` waited for `awaited`. With `node_local`, both count from their node's first rank."""

    rank: int
    awaited: int
    origin: int | None  # whose tokens `awaited` was to forward
    node_local: bool
    place: str | None  # the pod or host, if a prefix names it
    file: str
    line: int


@dataclass(frozen=True)
class Suspect:
    kind: Literal["rank", "node", "rail"]
    ranks: list[int]
    reason: str
    nodes: list[int] = field(default_factory=list)
    rail: int | None = None  # the index within each node of the GPUs that it joins

    @classmethod
    def rank(cls, rank: int, reason: str) -> "Suspect":
        return cls("rank", [rank], reason)


@dataclass(frozen=True)
class Cause:
    cause: str
    experiment: str


@dataclass(frozen=True)
class Diagnosis:
    """`failure` is the first cause, and None if the logs show no failure."""

    failure: Observation | None
    consequences: list[FailureKind]
    reporters: list[int]
    awaited: list[int]
    waits: list[WaitEdge]
    suspects: list[Suspect]  # likeliest first
    notes: list[str]  # what could be decoded
    causes: list[Cause]  # what could lie behind the first cause
    caveats: list[str]  # what these logs cannot tell
    evidence: list[Observation]
    files: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}


def listed(noun: str, numbers: Iterable[int], limit: int = 12) -> str:
    """`rank 3`, or `ranks 0-3, 7`."""
    values = sorted(set(numbers))
    runs: list[list[int]] = []
    for value in values:
        if runs and runs[-1][-1] == value - 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    parts = [f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs[:limit]]
    more = sum(map(len, runs[limit:]))
    plural = "s" if len(values) > 1 else ""
    return f"{noun}{plural} {', '.join(parts)}" + (f" and {more} more" if more else "")

"""A run as a report sees it. Each table is read when it is first needed."""

from functools import cached_property
from typing import Any

from stress.analysis.first_cause import TIMEOUTS
from stress.kinds import CulpritKind, Word
from stress.report.results import Result
from stress.report.view.calls import Call, calls_by_rank
from stress.report.view.phases import Phases, read_phases


class Role(Word):
    """What the verdict says of a rank. A report adds no blame of its own."""

    CULPRIT = "culprit"
    LINK_END = "link end"
    SUSPECT = "suspect"
    STRAGGLER = "straggler"
    LOADED = "loaded"


class Run:
    def __init__(self, result: Result) -> None:
        self.folder, self.document = result.folder, result.document
        self.ranks: int = self.document["ranks"]
        self.nodes: int = self.document["nodes"]
        self.ranks_per_node: int = self.ranks // self.nodes
        self.failure: dict[str, Any] | None = self.document["failure"]
        self.culprit: dict[str, Any] = self.document["culprit"] or {}

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def ranks_of(self, node: int) -> range:
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    def host_of(self, node: int) -> str | None:
        placement = self.document["placement"]
        return placement[node].get("host") if 0 <= node < len(placement) else None

    @cached_property
    def roles(self) -> dict[int, Role]:
        roles = dict.fromkeys(self.document["loaded"], Role.LOADED)
        roles |= dict.fromkeys(self.document["stragglers"], Role.STRAGGLER)
        kind = self.culprit.get("kind")
        if kind in (CulpritKind.RANK, CulpritKind.NODE):
            roles |= dict.fromkeys(self.culprit["ranks"], Role.CULPRIT)
        elif kind == CulpritKind.LINK:
            roles |= dict.fromkeys(self.culprit["ranks"], Role.LINK_END)
        elif kind is not None:
            roles |= dict.fromkeys(self.culprit["suspects"], Role.SUSPECT)
        return {rank: roles[rank] for rank in sorted(roles) if 0 <= rank < self.ranks}

    @property
    def link(self) -> list[int]:
        """The two nodes of the link that is blamed, if one is."""
        return self.culprit["nodes"] if self.culprit.get("kind") == CulpritKind.LINK else []

    @property
    def stood_still(self) -> bool:
        """Whether the ranks had been at rest for some time when their last calls were noted."""
        return self.failure is not None and self.failure["kind"] in TIMEOUTS

    @cached_property
    def phases(self) -> Phases:
        return read_phases(self.folder, self.ranks, self.document["first_step_s"] or 0.0)

    @property
    def has_last_calls(self) -> bool:
        return len(self.phases.last) > 0

    @cached_property
    def calls(self) -> list[list[Call]]:
        """Each rank's last calls, or in a run that kept none, its first."""
        return calls_by_rank(
            self.phases.last if self.has_last_calls else self.phases.first, self.ranks
        )

    @cached_property
    def observations(self) -> list[dict[str, Any]]:
        rows = self.rows("failures")
        return sorted(rows, key=lambda row: (not row["first"], row["time_s"] or 0.0))

    @cached_property
    def faults(self) -> list[dict[str, Any]]:
        """The events of those that acted."""
        rows = [row for row in self.rows("faults") if row["event"] != "armed"]
        return sorted(rows, key=lambda row: row["time_s"])

    @property
    def failed_s(self) -> float | None:
        """When the first cause was seen."""
        times = (row["time_s"] for row in self.observations if row["first"])
        return next(times, None) if self.failure else None

    def rows(self, table: str) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self.folder.table(table).to_pylist()
        return rows

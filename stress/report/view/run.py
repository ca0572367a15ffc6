"""A run as a report sees it. Each table is read when it is first needed."""

from functools import cached_property
from typing import Any

from stress.analysis.first_cause import TIMEOUTS
from stress.errors import BadInput
from stress.history.results.run import RunResult
from stress.kinds import CulpritKind, Word
from stress.report.results import OpenedResult
from stress.report.view.calls import Call, calls_by_rank
from stress.report.view.phases import Phases, read_phases


class RankRole(Word):
    """What the verdict says of a rank. A report adds no blame of its own."""

    CULPRIT = "culprit"
    LINK_END = "link end"
    SUSPECT = "suspect"
    STRAGGLER = "straggler"
    LOADED = "loaded"


class RunView:
    def __init__(self, opened: OpenedResult) -> None:
        if not isinstance(opened.result, RunResult):
            raise BadInput(f"{opened.folder.location} is a {opened.type}, not a run")
        self.folder, self.result = opened.folder, opened.result
        self.ranks, self.nodes = self.result.ranks, self.result.nodes
        self.ranks_per_node = self.ranks // self.nodes
        self.failure, self.culprit = self.result.failure, self.result.culprit
        # The rank that saw the first cause. None if the driver did, or if there was none.
        self.observer = self.failure.rank if self.failure else None
        self.blames_a_node = self.culprit is not None and self.culprit.kind == CulpritKind.NODE

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def ranks_of(self, node: int) -> range:
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    def host_of(self, node: int) -> str | None:
        placement = self.result.placement
        return placement[node].host if 0 <= node < len(placement) else None

    @cached_property
    def roles(self) -> dict[int, RankRole]:
        roles = dict.fromkeys(self.result.loaded, RankRole.LOADED)
        roles |= dict.fromkeys(self.result.stragglers, RankRole.STRAGGLER)
        if (culprit := self.culprit) is not None:
            if culprit.kind in (CulpritKind.RANK, CulpritKind.NODE):
                roles |= dict.fromkeys(culprit.ranks, RankRole.CULPRIT)
            elif culprit.kind == CulpritKind.LINK:
                roles |= dict.fromkeys(culprit.ranks, RankRole.LINK_END)
            else:
                roles |= dict.fromkeys(culprit.suspects, RankRole.SUSPECT)
        return {rank: roles[rank] for rank in sorted(roles) if 0 <= rank < self.ranks}

    @property
    def link(self) -> list[int]:
        """The two nodes of the link that is blamed, if one is."""
        return self.culprit.nodes if self.culprit and self.culprit.kind == CulpritKind.LINK else []

    @property
    def stood_still(self) -> bool:
        """Whether the ranks had been at rest for some time when their last calls were noted."""
        return self.failure is not None and self.failure.kind in TIMEOUTS

    @cached_property
    def phases(self) -> Phases:
        return read_phases(self.folder, self.ranks, self.result.first_step_s or 0.0)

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
        """The events of the faults that acted, in order of time."""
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

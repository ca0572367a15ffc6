"""`expect`: what must happen for the run to pass."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from stress.fields.problems import FieldError, Path, require_below
from stress.fields.steps import Operation
from stress.fields.units import AnyCase, Index, Section
from stress.kinds import CulpritKind, FailureKind, Phase
from stress.scenario.server import ExpectedCoping
from stress.scenario.topology import Topology


class ExpectedCulprit(Section):
    kind: Annotated[CulpritKind, AnyCase] | None = None
    rank: Index | None = None
    ranks: list[Index] | None = None
    node: Index | None = None
    nodes: list[Index] | None = None
    link: Annotated[list[Index], Field(min_length=2, max_length=2)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _says_something(self) -> "ExpectedCulprit":
        if not self.model_dump(exclude_none=True):
            raise FieldError((), "name a rank, a node, a link or a kind")
        return self


class Expect(Section):
    """With no key but `stragglers` and `server`, a clean run is expected."""

    failure: Annotated[FailureKind, AnyCase] | None = None
    culprit: ExpectedCulprit | None = None
    step: Index | None = None
    phase: Annotated[Phase, AnyCase] | None = None
    # The one that really faulted, as a sync after each operation shows.
    operation: Annotated[Operation, AnyCase] | None = None
    stragglers: list[Index] | None = None
    server: ExpectedCoping | None = None

    @property
    def a_failure(self) -> bool:
        keys = (self.failure, self.culprit, self.step, self.phase, self.operation)
        return any(key is not None for key in keys)

    def check_against(self, topology: Topology, knows_ranks: bool = True) -> None:
        named: dict[Path, int | list[int] | None] = {("stragglers",): self.stragglers}
        if self.culprit is not None:
            for key in ("rank", "ranks", "node", "nodes", "link"):
                named["culprit", key] = getattr(self.culprit, key)
        for path, value in named.items():
            is_node = path[-1] in ("node", "nodes", "link")
            if not (is_node or knows_ranks):
                continue
            count, noun = (topology.nodes, "node") if is_node else (topology.ranks, "rank")
            for number in [value] if isinstance(value, int) else value or []:
                require_below(path, number, count, noun)

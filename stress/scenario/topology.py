"""`topology` and `require`: where the ranks run, and what must be true of that place."""

from typing import Annotated, Literal

from pydantic import model_validator

from stress.scenario.problems import FieldError
from stress.scenario.units import AnyCase, Count, Index, Section

MAX_RANKS = 4096


class Topology(Section):
    nodes: Count = 1
    ranks_per_node: Count = 2
    # On a real cluster, lets several nodes share a host.
    colocate: bool = False
    # Lets several ranks share a GPU. They are time-sliced, so timings say nothing of speed.
    share_gpus: bool = False

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def ranks_of(self, node: int) -> range:
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    @model_validator(mode="after")
    def _is_bounded(self) -> "Topology":
        if self.ranks > MAX_RANKS:
            raise FieldError((), f"{self.ranks} ranks are more than the limit of {MAX_RANKS}")
        return self


class Require(Section):
    """A run fails if one of these is seen to be false, and is inconclusive if one is unproved."""

    hosts: Count | None = None
    gpus: Index | None = None
    transport: Annotated[Literal["tcp", "nvlink", "rdma", "local"], AnyCase] | None = None

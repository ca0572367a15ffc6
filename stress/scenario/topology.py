"""`topology` and `require`: where the ranks run, and what must be true of that place."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from stress.fields.problems import FieldError
from stress.fields.units import AnyCase, Count, Index, Section, fold_case
from stress.kinds import Word

MAX_RANKS = 4096
# Each takes half a GiB of the one GPU for its CUDA context alone.
MAX_SOFT_NIC_RANKS = 128


class LinkKind(Word):
    """Where two ranks are, relative to each other."""

    SELF = "self"
    NODE = "node"
    # Different nodes of one NVLink domain.
    DOMAIN = "domain"
    # Different domains, with the same local index or not.
    RAIL = "rail"
    CROSS_RAIL = "cross_rail"


def _text(value: Any) -> Any:
    """Labels are text, but YAML reads `true` and `3` as something else."""
    return str(value).lower() if isinstance(value, bool | int) else value


Name = Annotated[str, Field(pattern=r"^[!-~]{1,253}$"), BeforeValidator(_text)]


class Topology(Section):
    nodes: Count = 1
    ranks_per_node: Count = 2
    # On a real cluster, lets several nodes share a host.
    colocate: bool = False
    # Lets several ranks share a GPU. They are time-sliced, so timings say nothing of speed.
    share_gpus: bool = False
    # The host of each node, by name, address or Ray node id. With `colocate`, the one host.
    hosts: list[Name] | None = None
    # Only Ray nodes that have all of these labels are used.
    labels: dict[Name, Name] = {}
    # Ranks in one NVLink domain: 72 on a GB200 NVL72. Default: what the GPUs report.
    nvlink_domain: Count | None = None
    # The interface, or the subnet, on which ranks reach other nodes. Default: Ray's.
    data_interface: Name | None = None
    # `soft` puts every rank on one GPU, and a process plays the NICs between the nodes.
    rdma: Annotated[Literal["real", "soft"], AnyCase] = "real"

    @property
    def has_soft_nic(self) -> bool:
        return self.rdma == "soft"

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def ranks_of(self, node: int) -> range:
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    @property
    def domains(self) -> list[int]:
        """Each node's NVLink domain, as declared."""
        size = (self.nvlink_domain or self.ranks_per_node) // self.ranks_per_node
        return [node // size for node in range(self.nodes)]

    def link_kind(self, a: int, b: int, domains: Sequence[object] | None = None) -> LinkKind:
        """Between two ranks. `domains` has each node's NVLink domain, if not the declared one."""
        (node_a, local_a), (node_b, local_b) = (divmod(r, self.ranks_per_node) for r in (a, b))
        if node_a == node_b:
            return LinkKind.SELF if a == b else LinkKind.NODE
        domains = domains or self.domains
        if domains[node_a] == domains[node_b]:
            return LinkKind.DOMAIN
        return LinkKind.RAIL if local_a == local_b else LinkKind.CROSS_RAIL

    @model_validator(mode="before")
    @classmethod
    def _count_hosts(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("hosts"), list):
            return {"nodes": len(value["hosts"]) or 1, **value}
        return value

    @model_validator(mode="before")
    @classmethod
    def _soft_nic_shares_one_gpu(cls, value: Any) -> Any:
        if isinstance(value, dict) and fold_case(value.get("rdma")) == "soft":
            return {**value, "colocate": True, "share_gpus": True}
        return value

    @model_validator(mode="after")
    def _suits_a_soft_nic(self) -> "Topology":
        if self.has_soft_nic and self.nodes < 2:
            raise FieldError(("nodes",), "the soft NIC joins nodes, so it takes two or more")
        if self.has_soft_nic and self.ranks > MAX_SOFT_NIC_RANKS:
            raise FieldError((), f"the soft NIC takes at most {MAX_SOFT_NIC_RANKS} ranks")
        if self.has_soft_nic and self.nvlink_domain not in (None, self.ranks_per_node):
            raise FieldError(("nvlink_domain",), "with the soft NIC, each node is a domain")
        return self

    @model_validator(mode="after")
    def _is_bounded(self) -> "Topology":
        if self.ranks > MAX_RANKS:
            raise FieldError((), f"{self.ranks} ranks are more than the limit of {MAX_RANKS}")
        return self

    @model_validator(mode="after")
    def _can_be_placed(self) -> "Topology":
        if (self.nvlink_domain or 0) % self.ranks_per_node:
            raise FieldError(
                ("nvlink_domain",),
                f"counts ranks, so it is a multiple of ranks_per_node, {self.ranks_per_node}",
            )
        if self.hosts is None:
            return self
        wanted = 1 if self.colocate else self.nodes
        if len(self.hosts) != wanted:
            who = "colocate takes one" if self.colocate else f"there are {wanted} nodes"
            raise FieldError(("hosts",), f"names {len(self.hosts)} hosts, and {who}")
        for index, host in enumerate(self.hosts):
            if self.hosts.index(host) < index:
                raise FieldError(("hosts", index), f"{host} is named twice")
        return self


class Require(Section):
    """A run fails if one of these is seen to be false, and is inconclusive if one is unproved."""

    hosts: Count | None = None
    gpus: Index | None = None
    transport: Annotated[Literal["tcp", "nvlink", "rdma", "soft-rdma", "local"], AnyCase] | None = (
        None
    )

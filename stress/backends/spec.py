"""What epstress knows about a back end without importing its library or torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

from pydantic import ConfigDict

from stress.backends.violation import Violation
from stress.fields.units import Section

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class PluginOptions(Section):
    model_config = ConfigDict(extra="allow")


class BackendSpec:
    """Describes one back end. The defaults assume nothing, so override only what you know.

    `check` and `list` import a spec on machines with no GPU, so its module must not import torch.
    """

    # One line for `epstress list`.
    summary: ClassVar[str] = "another EP library"
    # The `Exchange` subclass as "module:Class". Only the ranks import it.
    exchange: str
    # The classes for each `route` other than `direct`, in the same form.
    routes: ClassVar[Mapping[str, str]] = {}
    # The keys of `backend_options`. By default any key is accepted.
    options: ClassVar[type[Section]] = PluginOptions
    # The options whose value is either JSON or the name of a JSON file.
    file_options: ClassVar[tuple[str, ...]] = ()
    # The packages that it imports beside torch and Triton.
    packages: ClassVar[tuple[str, ...]] = ()

    # None means that only the `Exchange` class can say.
    needs_gpu: ClassVar[bool | None] = None
    # Whether a CUDA graph can hold its dispatch and combine.
    can_capture: ClassVar[bool] = True
    # Whether its buffer has a token capacity that the `over_capacity` fault can exceed.
    has_token_capacity: ClassVar[bool] = True
    # Whether its output has the same shape for every batch, so that its GPU memory should not grow.
    has_fixed_shapes: ClassVar[bool] = False
    # Whether it takes `model.dtype: fp8-ue8m0`.
    takes_ue8m0_scales: ClassVar[bool] = False

    # Whether it always sends over TCP sockets.
    uses_tcp: ClassVar[bool] = False
    # Whether it sends through NCCL's collectives, which choose TCP or RDMA by NCCL's settings.
    uses_nccl_collectives: ClassVar[bool] = False
    # Whether its kernels send over NVLink and RDMA, where a fault on TCP cannot reach them.
    uses_rdma: ClassVar[bool] = False
    # Whether all its ranks must be in one NVLink domain.
    needs_one_nvlink_domain: ClassVar[bool] = False
    # The environment variable that chooses the interface of its sockets.
    interface_variable: ClassVar[str] = "NCCL_SOCKET_IFNAME"
    # The library that the soft NIC stands in for: "nvshmem" or "nccl". None if it cannot serve it.
    soft_nic_library: ClassVar[str | None] = None
    # Set if it sends a token over RDMA once to each group of this many ranks, which forwards it.
    forwarding_group_ranks: ClassVar[int | None] = None

    def __init__(self, name: str) -> None:
        self.name = name

    def check_against(self, scenario: Scenario) -> None:
        """Raise `FieldError` if the scenario is not valid for this back end."""

    def limits(self, scenario: Scenario) -> Iterable[Violation]:
        """The library's limits that a valid scenario crosses. `soak` and `shrink` avoid them."""
        return ()

    def timeout_s(self, scenario: Scenario) -> float | None:
        """When its kernels give up on a peer. After a stall, the run waits for that message."""
        return None

    def group_timeout_s(self, scenario: Scenario) -> float | None:
        """The timeout of its process group, if the scenario sets one."""
        return None

    def survives_peer_loss(self, scenario: Scenario) -> bool:
        """Whether it is set to drop a dead peer and go on."""
        return bool(getattr(scenario.options, "enable_shrink", False))

    def default_capacity(self, scenario: Scenario) -> int | None:
        """The tokens per rank that its buffer is made for, if that is not the largest batch."""
        return None

    def enforces_capacity(self, prefill: bool) -> bool:
        """Whether the batches of a prefill step, or else of a decode step, must fit its buffer."""
        return False

    def buffer_bytes(self, scenario: Scenario) -> int:
        """The GPU memory that the library takes on each rank."""
        return 0

    def padded_rows(self, scenario: Scenario) -> int | None:
        """The rows that dispatch returns, if it always makes room for the worst case."""
        return None

    def row_header_bytes(self, scenario: Scenario) -> int:
        """What it sends with each dispatched row, as its own benchmarks count it."""
        return 0

    def nvlink_ranks(self, scenario: Scenario) -> int:
        """How many consecutive ranks its messages count as one NVLink group."""
        return scenario.topology.ranks_per_node

    def rdma_peers(self, scenario: Scenario, rank: int) -> list[int]:
        """The other ranks to which this rank's kernels post RDMA requests."""
        topology = scenario.topology
        node = topology.node_of(rank)
        return [peer for peer in range(topology.ranks) if topology.node_of(peer) != node]


def rail_peers(scenario: Scenario, rank: int) -> list[int]:
    """The ranks that have the same local index as this one, on the other nodes."""
    size, ranks = scenario.topology.ranks_per_node, scenario.topology.ranks
    return [peer for peer in range(rank % size, ranks, size) if peer != rank]


def domain_ranks(scenario: Scenario) -> int:
    """How many ranks can map each other's GPU memory, as far as the scenario says."""
    topology = scenario.topology
    if topology.colocate or topology.share_gpus:
        return topology.ranks
    return min(topology.ranks, topology.nvlink_domain or topology.ranks_per_node)


def engine_capacity(scenario: Scenario) -> int | None:
    """The tokens per rank that the scheduler's engine makes a buffer for, if it has a rule."""
    has_rule = scenario.workload.requests is not None and scenario.scheduler.buffer_holds_a_chunk
    return scenario.sizes.prefill_chunk if has_rule else None

"""The rules that span sections of a scenario."""

from typing import Any

from pydantic import ValidationError

from stress.backends.registry import usable_backends
from stress.backends.spec import BackendSpec
from stress.fields.problems import FieldError, Nested, Path, inside, require_below
from stress.scenario import routing
from stress.scenario.model import Model
from stress.scenario.rdma_schedule import RdmaSchedule
from stress.scenario.topology import Topology
from stress.scenario.workload import MAX_TOKENS, Workload


def check_backend(
    spec: BackendSpec, options: dict[str, Any], route: str, workload: Workload
) -> None:
    try:
        spec.options.model_validate(options)
    except ValidationError as error:
        raise Nested(("backend_options",), spec.options, error) from None
    if route != "direct" and route not in spec.routes:
        raise FieldError(("route",), f"{spec.name} has its own routes: leave route out")
    # With requests, a graph can hold the shared experts and leave the exchange out.
    has_pieces = workload.requests is not None and spec.needs_gpu
    if workload.cuda_graph and not (spec.can_capture or has_pieces):
        raise FieldError(
            ("workload", "cuda_graph"),
            f"{spec.name} waits on the host for row counts, so it cannot be captured",
        )


def check_soft_nic(
    spec: BackendSpec, topology: Topology, model: Model, schedule: RdmaSchedule
) -> None:
    if not topology.has_soft_nic:
        if schedule != "prompt":
            raise FieldError(
                ("rdma_schedule",), "only the soft NIC has one: set topology.rdma: soft"
            )
        return
    if spec.soft_nic_library is None:
        valid = ", ".join(name for name, one in usable_backends().items() if one.soft_nic_library)
        raise FieldError(("topology", "rdma"), f"the soft NIC serves {valid}, not {spec.name}")
    for index, hold in enumerate(schedule if isinstance(schedule, list) else ()):
        with inside("rdma_schedule", index):
            hold.check_against(topology, model.layers)


def check_tokens(tokens: list[int], topology: Topology) -> None:
    path = ("workload", "tokens_per_rank")
    if len(tokens) != topology.ranks:
        raise FieldError(path, f"has {len(tokens)} entries for {topology.ranks} ranks")
    if max(tokens) > MAX_TOKENS:
        raise FieldError(path, f"must be at most {MAX_TOKENS}")


def check_routing(
    spec: routing.Routing, model: Model, topology: Topology, experts_per_rank: int
) -> None:
    path: Path = ("workload", "routing")
    if isinstance(spec, routing.HotExperts):
        if isinstance(spec.experts, list) and spec.experts:
            require_below((*path, "experts"), max(spec.experts), model.num_experts, "expert")
        elif isinstance(spec.experts, list) or not 1 <= spec.experts <= model.num_experts:
            raise FieldError((*path, "experts"), f"must name 1 to {model.num_experts} experts")
    if isinstance(spec, routing.Recorded):
        if len(spec.layers[0]) != model.num_experts:
            message = f"has {len(spec.layers[0])} loads for {model.num_experts} experts"
            raise FieldError((*path, "loads"), message)
        if not all(map(any, spec.layers)):
            raise FieldError((*path, "loads"), "every load of a layer is 0")
    first_rank = 0
    if isinstance(spec, routing.HotRank):
        require_below((*path, "rank"), spec.rank, topology.ranks, "rank")
        first_rank = spec.rank
    if isinstance(spec, routing.HotNode):
        require_below((*path, "node"), spec.node, topology.nodes, "node")
        first_rank = topology.ranks_of(spec.node)[0]
    if first_rank * experts_per_rank >= model.physical_experts:
        raise FieldError(path, f"rank {first_rank} holds no expert, so it cannot be hot")
    if spec.group_limited:
        _check_groups(model)


def _check_groups(model: Model) -> None:
    if model.num_experts % model.groups:
        raise FieldError(("model", "groups"), f"must divide num_experts, {model.num_experts}")
    if model.topk_groups > model.groups:
        raise FieldError(("model", "topk_groups"), f"must be at most groups, {model.groups}")
    if model.topk_groups * model.num_experts // model.groups < model.num_topk:
        raise FieldError(("model", "topk_groups"), f"holds fewer than {model.num_topk} experts")

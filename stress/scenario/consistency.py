"""The rules that span sections of a scenario."""

from pydantic import ValidationError

from stress.kinds import Phase
from stress.scenario import routing
from stress.scenario.backends import BACKENDS
from stress.scenario.problems import FieldError, Nested, Path, require_below
from stress.scenario.rank_faults import Corrupt, OverCapacity, RankFault
from stress.scenario.schema import MAX_TOKENS, Scenario
from stress.scenario.serving_rules import check_serving


def check_consistency(scenario: Scenario) -> None:
    _check_backend(scenario)
    _check_soft_nic(scenario)
    check_serving(scenario)
    _check_tokens(scenario)
    _check_routing(scenario)
    for index, fault in enumerate(scenario.faults):
        try:
            if isinstance(fault, Corrupt) and fault in scenario.faults[:index]:
                raise FieldError((), "is there twice, and would flip the bit back")
            if isinstance(fault, RankFault):
                _check_rank_fault(scenario, fault)
            else:
                fault.check_against(scenario)
        except FieldError as error:
            raise FieldError(("faults", index, *error.path), str(error)) from None
    _check_expect(scenario)


def _check_backend(scenario: Scenario) -> None:
    backend = scenario.backend_info
    try:
        backend.options.model_validate(scenario.backend_options)
    except ValidationError as error:
        raise Nested(("backend_options",), backend.options, error) from None
    if scenario.route != "direct" and not backend.routes:
        raise FieldError(("route",), f"{scenario.backend} has its own routes: leave route out")
    # With requests, a graph can hold the shared experts and leave the exchange out.
    has_pieces = scenario.workload.requests is not None and backend.needs_gpu
    if scenario.workload.cuda_graph and not (backend.can_capture or has_pieces):
        raise FieldError(
            ("workload", "cuda_graph"),
            f"{scenario.backend} waits on the host for row counts, so it cannot be captured",
        )


def _check_soft_nic(scenario: Scenario) -> None:
    topology, schedule = scenario.topology, scenario.rdma_schedule
    if not topology.has_soft_nic:
        if schedule != "prompt":
            raise FieldError(
                ("rdma_schedule",), "only the soft NIC has one: set topology.rdma: soft"
            )
        return
    if scenario.backend_info.rdma_library is None:
        valid = ", ".join(name for name, backend in BACKENDS.items() if backend.rdma_library)
        raise FieldError(
            ("topology", "rdma"), f"the soft NIC serves {valid}, not {scenario.backend}"
        )
    if scenario.backend in ("deepep", "deepep-auto") and topology.ranks_per_node != 8:
        raise FieldError(
            ("topology", "ranks_per_node"), "must be 8: DeepEP's normal kernels know no other node"
        )
    for index, hold in enumerate(schedule if isinstance(schedule, list) else ()):
        try:
            hold.check_against(scenario)
        except FieldError as error:
            raise FieldError(("rdma_schedule", index, *error.path), str(error)) from None


def _check_tokens(scenario: Scenario) -> None:
    path = ("workload", "tokens_per_rank")
    tokens, ranks = scenario.tokens, scenario.topology.ranks
    if len(tokens) != ranks:
        raise FieldError(path, f"has {len(tokens)} entries for {ranks} ranks")
    if max(tokens) > MAX_TOKENS:
        raise FieldError(path, f"must be at most {MAX_TOKENS}")


def _check_routing(scenario: Scenario) -> None:
    path: Path = ("workload", "routing")
    spec, model, topology = scenario.workload.routing, scenario.model, scenario.topology
    if isinstance(spec, routing.HotExperts):
        if isinstance(spec.experts, list) and spec.experts:
            require_below((*path, "experts"), max(spec.experts), model.num_experts, "expert")
        elif isinstance(spec.experts, list) or not 1 <= spec.experts <= model.num_experts:
            raise FieldError((*path, "experts"), f"must name 1 to {model.num_experts} experts")
    if isinstance(spec, routing.Recorded):
        if len(spec.loads) != model.num_experts:
            message = f"has {len(spec.loads)} loads for {model.num_experts} experts"
            raise FieldError((*path, "loads"), message)
        if not any(spec.loads):
            raise FieldError((*path, "loads"), "every load is 0")
    first_rank = 0
    if isinstance(spec, routing.HotRank):
        require_below((*path, "rank"), spec.rank, topology.ranks, "rank")
        first_rank = spec.rank
    if isinstance(spec, routing.HotNode):
        require_below((*path, "node"), spec.node, topology.nodes, "node")
        first_rank = topology.ranks_of(spec.node)[0]
    if first_rank * scenario.experts_per_rank >= model.physical_experts:
        raise FieldError(path, f"rank {first_rank} holds no expert, so it cannot be hot")
    if spec.group_limited:
        _check_groups(scenario)


def _check_groups(scenario: Scenario) -> None:
    model = scenario.model
    if model.num_experts % model.groups:
        raise FieldError(("model", "groups"), f"must divide num_experts, {model.num_experts}")
    if model.topk_groups > model.groups:
        raise FieldError(("model", "topk_groups"), f"must be at most groups, {model.groups}")
    if model.topk_groups * model.num_experts // model.groups < model.num_topk:
        raise FieldError(("model", "topk_groups"), f"holds fewer than {model.num_topk} experts")


def _check_expect(scenario: Scenario) -> None:
    topology, expect = scenario.topology, scenario.expect
    if scenario.hunt and expect.a_failure:
        raise FieldError(("hunt",), "a hunt may end either way: leave the failure out of expect")
    named: dict[Path, int | list[int] | None] = {("expect", "stragglers"): expect.stragglers}
    if expect.culprit is not None:
        for key in ("rank", "ranks", "node", "nodes", "link"):
            named["expect", "culprit", key] = getattr(expect.culprit, key)
    for path, value in named.items():
        is_node = path[-1] in ("node", "nodes", "link")
        count, noun = (topology.nodes, "node") if is_node else (topology.ranks, "rank")
        for number in [value] if isinstance(value, int) else value or []:
            require_below(path, number, count, noun)


def _check_rank_fault(scenario: Scenario, fault: RankFault) -> None:
    require_below(("rank",), fault.rank, scenario.topology.ranks, "rank")
    require_below(("layer",), fault.layer, scenario.model.layers, "layer")
    if fault.needs_gpu and scenario.backend_info.needs_gpu is False:
        raise FieldError(("kind",), f"{fault.kind} needs a GPU back end, not {scenario.backend}")
    if fault.phase is Phase.GRAPH_CAPTURE and not scenario.workload.cuda_graph:
        raise FieldError(("phase",), "nothing is captured without workload.cuda_graph: true")
    if isinstance(fault, OverCapacity) and scenario.backend in ("nccl", "deepep"):
        raise FieldError(("kind",), f"{scenario.backend} has no token capacity to go over")
    if isinstance(fault, Corrupt):
        if fault.from_rank is not None:
            require_below(("from_rank",), fault.from_rank, scenario.topology.ranks, "rank")
        if fault.bit is not None:
            row_bits = 8 * scenario.row_bytes[fault.phase is Phase.COMBINE]
            if fault.bit >= row_bits:
                raise FieldError(("bit",), f"a row has bits 0 to {row_bits - 1}")
        if fault.step % scenario.workload.check_every:
            raise FieldError(("step",), "workload.check_every leaves this step unchecked")

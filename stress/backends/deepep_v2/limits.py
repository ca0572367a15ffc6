"""The limits of V2's `ElasticBuffer`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stress.backends import shape_limits
from stress.backends.deepep_v2.options import ElasticOptions
from stress.backends.violation import Violation

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


def violations(scenario: Scenario) -> Iterator[Violation]:
    topology = scenario.topology
    options: ElasticOptions = scenario.options
    if topology.ranks > 1024:
        message = f"{topology.ranks} ranks are more than the kernels' 1024"
        yield Violation("rank_count", "topology", message, "use fewer ranks")
    elif options.allow_hybrid_mode is not False and (
        topology.nodes > 32 or topology.ranks_per_node > 64
    ):
        message = "hybrid mode takes at most 32 NVLink domains of 64 ranks"
        yield Violation(
            "rank_count", "topology", message, "set backend_options.allow_hybrid_mode: false"
        )
    yield from shape_limits.hidden_multiple_of(scenario, 256)
    yield from shape_limits.experts_divide(scenario)
    yield from shape_limits.experts_at_most(scenario.model.physical_experts, 2048, "in all")
    most_on_a_rank = 512 if options.module == "deep_ep_v25" else 256
    yield from shape_limits.experts_at_most(scenario.experts_per_rank, most_on_a_rank, "on a rank")
    yield from shape_limits.topk_at_most(scenario, 32)
    yield from shape_limits.tokens_fit(scenario)
    if (
        options.num_qps
        and options.num_allocated_qps
        and options.num_qps > options.num_allocated_qps
    ):
        message = f"only {options.num_allocated_qps} queue pairs are allocated"
        yield Violation("num_qps", "backend_options.num_qps", message, "raise num_allocated_qps")
    if options.do_cpu_sync and scenario.workload.cuda_graph:
        message = "a wait on the host cannot be captured"
        yield Violation("capture", "backend_options.do_cpu_sync", message, "leave it out")
    if options.sl_idx is not None and "EP_OVERRIDE_RDMA_SL" in scenario.env:
        message = "DeepEP overwrites it with env.EP_OVERRIDE_RDMA_SL"
        yield Violation("overwritten_setting", "backend_options.sl_idx", message, "leave one out")

"""The limits of V1's normal kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stress.backends import shape_limits
from stress.backends.deepep.options import ChunkConfig, NormalOptions
from stress.backends.deepep_common import limits as common
from stress.backends.deepep_common.limits import INT32_MAX, NVLINK_RANKS
from stress.backends.violation import Violation
from stress.fields.problems import FieldError

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario

RANK_COUNTS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_DEFAULT_SMS = 20
_INTERNODE_SMS = range(4, 57)
# Half a row and a barrier must fit a warp's 8 KiB of TMA staging; across nodes a whole row, 16 KiB.
_MAX_DISPATCH_ROW_BYTES = 2 * (8192 - 8)
# What DeepEP reserves beside each row for indices, weights, scales and its source.
_NVL_EXTRA_BYTES, _RDMA_EXTRA_BYTES = 2056, 2072
_COMBINE_FORWARDER_WARPS = 24
# Whether it is broken, what it asks, and the fix.
_Rule = tuple[bool, str, str]


def violations(scenario: Scenario) -> Iterator[Violation]:
    ranks, model = scenario.topology.ranks, scenario.model
    yield from _topology(scenario)
    yield from shape_limits.experts_divide(scenario)
    yield from shape_limits.topk_at_most(scenario, 32)
    if scenario.row_bytes[0] > _MAX_DISPATCH_ROW_BYTES:
        message = f"a {model.dtype} row of {model.hidden} overflows the TMA staging buffer"
        yield Violation(
            "hidden", "model.hidden", message, "use model.dtype: fp8, or less than 8192"
        )
    if ranks > NVLINK_RANKS:
        yield from _internode(scenario)
        yield from _padding_in_a_graph(scenario)
    else:
        yield from shape_limits.experts_at_most(scenario.experts_per_rank, 128, "on a rank")
    yield from _chunks(scenario)
    nvl_bytes, rdma_bytes = buffer_bytes(scenario)
    options, limit = scenario.options, INT32_MAX - 1 if ranks > NVLINK_RANKS else None
    # DeepEP's hint allows for a top-k of 128, so only a buffer without room for the rows is short.
    for option, hint in (("num_nvl_bytes", nvl_bytes), ("num_rdma_bytes", rdma_bytes)):
        given = getattr(options, option)
        rows_only = hint * 2 * model.hidden // (2 * model.hidden + _RDMA_EXTRA_BYTES)
        yield from common.v1_buffer(option, given, hint if given is None else rows_only, limit)
    if options.num_rdma_bytes and ranks <= NVLINK_RANKS:
        message = f"{NVLINK_RANKS} ranks or fewer use no RDMA buffer, and DeepEP refuses one"
        yield Violation("buffer_unused", "backend_options.num_rdma_bytes", message, "leave it out")


def check_soft_nodes(scenario: Scenario) -> None:
    if scenario.topology.has_soft_nic and scenario.topology.ranks_per_node != NVLINK_RANKS:
        raise FieldError(
            ("topology", "ranks_per_node"), "must be 8: DeepEP's normal kernels know no other node"
        )


def buffer_bytes(scenario: Scenario) -> tuple[int, int]:
    """About what DeepEP's hints give for the NVLink and the RDMA buffer."""
    ranks, row_bytes = scenario.topology.ranks, 2 * scenario.model.hidden
    nodes, nvl_bytes, rdma_bytes = ranks // NVLINK_RANKS if ranks > NVLINK_RANKS else 0, 0, 0
    for config in _configs(scenario).values():
        channels = config.num_sms // 2
        nvl_rows = channels * min(ranks, NVLINK_RANKS) * config.num_max_nvl_chunked_recv_tokens
        rdma_rows = 2 * channels * nodes * config.rdma_ring_tokens
        nvl_bytes = max(nvl_bytes, nvl_rows * (row_bytes + _NVL_EXTRA_BYTES))
        rdma_bytes = max(rdma_bytes, rdma_rows * (row_bytes + _RDMA_EXTRA_BYTES))
    return nvl_bytes, rdma_bytes


def _configs(scenario: Scenario) -> dict[str, ChunkConfig]:
    """The given ones, or else the receive sizes that DeepEP recommends."""
    options: NormalOptions = scenario.options
    sizes = ((8, 256), (64, 288), (96, 480), (128, 560))
    recommended = ChunkConfig(
        num_sms=options.num_sms or _DEFAULT_SMS,
        num_max_nvl_chunked_send_tokens=1,
        num_max_nvl_chunked_recv_tokens=next(
            (n for r, n in sizes if scenario.topology.ranks <= r), 720
        ),
        num_max_rdma_chunked_send_tokens=8,
        num_max_rdma_chunked_recv_tokens=128,
    )
    return {name: given or recommended for name, given in options.deepep_config}


def _topology(scenario: Scenario) -> Iterator[Violation]:
    topology, options = scenario.topology, scenario.options
    if topology.ranks not in RANK_COUNTS:
        yield Violation(
            "rank_count",
            "topology",
            f"the normal kernels are not built for {topology.ranks} ranks",
            f"use one of {', '.join(map(str, RANK_COUNTS))}, or backend deepep-ll or deepep-v2",
        )
    group = min(topology.ranks, NVLINK_RANKS)
    spans_hosts = options.use_fabric or options.allow_mnnvl
    if topology.ranks_per_node % group and not (
        spans_hosts or topology.colocate or topology.share_gpus
    ):
        yield Violation(
            "ranks_per_host",
            "topology.ranks_per_node",
            f"each {group} consecutive ranks open each other's memory, so they must share a host",
            f"use {group}, or topology.colocate: true, or on GB200 backend_options.use_fabric",
        )


def _internode(scenario: Scenario) -> Iterator[Violation]:
    model, nodes = scenario.model, scenario.topology.ranks // NVLINK_RANKS
    yield from shape_limits.hidden_multiple_of(scenario, 256)
    yield from shape_limits.experts_at_most(
        scenario.experts_per_rank * NVLINK_RANKS, 512, "on a node"
    )
    reached = min(nodes, model.num_topk)
    if scenario.workload.routing.group_limited and not model.redundant_experts:
        reached = min(
            reached, model.topk_groups * (-(-nodes // model.groups) + bool(nodes % model.groups))
        )
    if reached > 8:
        message = "a token may reach more than the kernels' 8 nodes"
        yield Violation("nodes_per_token", "model.num_topk", message, "use 8 or fewer")
    sms = max(config.num_sms for config in _configs(scenario).values())
    if sms not in _INTERNODE_SMS:
        message = f"across nodes the kernels take 4 to 56 SMs, not {sms}"
        yield Violation("num_sms", "backend_options.num_sms", message, f"use {_DEFAULT_SMS}")
    queue_pairs = scenario.options.num_qps_per_rank or sms
    if queue_pairs < sms and queue_pairs != sms // 2:
        message = f"{sms} SMs need exactly {sms // 2} queue pairs, or at least {sms}"
        yield Violation("num_qps", "backend_options.num_qps_per_rank", message, f"use {sms}")
    yield from common.v1_overwrites(scenario, queue_pairs)


def _padding_in_a_graph(scenario: Scenario) -> Iterator[Violation]:
    """Combine counts the padding as the last sender's rows, and no receiver takes them."""
    ranks, config = scenario.topology.ranks, _configs(scenario)["normal_combine"]
    ring_rows = config.num_max_nvl_chunked_recv_tokens // (ranks // NVLINK_RANKS)
    if scenario.workload.cuda_graph and ranks * scenario.capacity > ring_rows:
        message = (
            "across nodes, combine also sends the rows that pad a captured dispatch, "
            f"and hangs if there are more than {ring_rows}"
        )
        fix = "leave it out, or use backend deepep-ll or deepep-v2"
        yield Violation("graph_padding", "workload.cuda_graph", message, fix)


def _chunks(scenario: Scenario) -> Iterator[Violation]:
    configs, nodes = _configs(scenario), max(1, scenario.topology.ranks // NVLINK_RANKS)
    counts = {config.num_sms for config in configs.values()}
    if len(counts) > 1 or any(count % 2 for count in counts):
        message = f"dispatch and combine need one even SM count, and have {sorted(counts)}"
        yield Violation("num_sms", "backend_options", message, "give both the same even num_sms")
    for name, config in scenario.options.deepep_config:
        if config is None:
            continue
        rules = _rules_of_any_config(config)
        if name == "normal_combine" and nodes > 1:
            rules += _rules_of_combine(config, nodes)
        field = f"backend_options.deepep_config.{name}"
        for broken, message, fix in rules:
            if broken:
                yield Violation("chunk_config", field, message, fix)


def _rules_of_any_config(config: ChunkConfig) -> list[_Rule]:
    return [
        (
            config.num_max_nvl_chunked_send_tokens >= config.num_max_nvl_chunked_recv_tokens,
            "the NVLink send chunk must be smaller than the receive chunk",
            "send fewer tokens at once",
        ),
        (
            config.num_max_rdma_chunked_send_tokens > config.rdma_ring_tokens // 2,
            "the RDMA send chunk must be at most half the receive chunk",
            "send fewer tokens at once",
        ),
    ]


def _rules_of_combine(config: ChunkConfig, nodes: int) -> list[_Rule]:
    """Across nodes, each node has a share of the NVLink ring, and warps that forward from it."""
    nvl_recv = config.num_max_nvl_chunked_recv_tokens
    nvl_send = config.num_max_nvl_chunked_send_tokens
    rdma_send = config.num_max_rdma_chunked_send_tokens
    warps = max(_COMBINE_FORWARDER_WARPS // nodes, 1)
    least_share = max(rdma_send + 1, nvl_send + warps)
    return [
        (
            nvl_recv % nodes != 0,
            f"the NVLink receive chunk must divide among {nodes} nodes",
            f"use {nvl_recv + -nvl_recv % nodes}",
        ),
        (
            rdma_send < warps,
            f"on {nodes} nodes, the RDMA send chunk needs a token for each of {warps} warps",
            f"set num_max_rdma_chunked_send_tokens to {warps} or more",
        ),
        (
            nvl_recv // nodes < least_share,
            f"each of {nodes} nodes has {nvl_recv // nodes} tokens of the NVLink receive chunk, "
            f"and these send chunks need {least_share}",
            f"set num_max_nvl_chunked_recv_tokens to {least_share * nodes} or more",
        ),
    ]

import pytest

from stress.backends.deepep_ll.limits import buffer_bytes
from stress.errors import BadInput
from stress.limits import predict
from stress.scenario.loading import parse_scenario

BASE = "model: {preset: deepseek-v3}\ntopology: {nodes: 2, ranks_per_node: 8}"
COMBINE = "backend_options.deepep_config.normal_combine"
FOUR_RANKS_OF_512 = "topology.ranks_per_node=2 model.num_experts=2048"
HT, ONE_SIDED = "backend_options.algorithm=high_throughput", "flashinfer-one-sided"
TWO_ON_A_NODE, ONE_DOMAIN = "topology.ranks_per_node=2", "topology.nvlink_domain"


def scenario(backend, changes=""):
    return parse_scenario(BASE, "s.yaml", [f"backend={backend}", *changes.split()])


@pytest.mark.parametrize(
    ("backend", "changes", "limits"),
    [
        *((backend, "", "") for backend in ("gloo", "nccl", "deepep", "deepep-ll", "deepep-v2")),
        ("deepep", "topology.nodes=5 model.num_experts=320", "rank_count"),
        ("deepep", "topology.nodes=20 model.redundant_experts=64", ""),
        ("deepep", "topology.ranks_per_node=4", "ranks_per_host"),
        ("deepep", "topology.ranks_per_node=4 topology.share_gpus=true", ""),
        ("deepep", "topology.ranks_per_node=4 backend_options.use_fabric=true", ""),
        ("deepep", "model.hidden=8192", "hidden"),
        ("deepep", "model.hidden=8192 model.dtype=fp8", ""),
        ("deepep", "model.hidden=2880", "hidden"),
        ("deepep", "topology.nodes=1 model.hidden=2880", ""),
        ("deepep", "model.num_topk=33", "num_topk"),
        ("deepep", "topology.nodes=16 model.num_topk=9", "nodes_per_token"),
        (
            "deepep",
            "topology.nodes=1 topology.ranks_per_node=2 model.num_experts=258",
            "num_experts",
        ),
        ("deepep", "backend_options.num_sms=21", "num_sms"),
        ("deepep", "workload.cuda_graph=true workload.tokens_per_rank=10", "graph_padding"),
        ("deepep", "workload.cuda_graph=true workload.tokens_per_rank=9", ""),
        ("deepep", "workload.cuda_graph=true topology.nodes=1", ""),
        ("deepep-auto", "workload.cuda_graph=true", ""),
        ("deepep", "backend_options.num_qps_per_rank=12", "num_qps"),
        ("deepep", "backend_options.num_qps_per_rank=10", ""),
        ("deepep", "backend_options.num_nvl_bytes=2GiB", "buffer_int32"),
        ("deepep", "topology.nodes=1 backend_options.num_nvl_bytes=2GiB", ""),
        ("deepep", "backend_options.num_nvl_bytes=1000000001", "buffer_alignment"),
        ("deepep", "backend_options.num_rdma_bytes=1MiB", "buffer_too_small"),
        ("deepep", "topology.nodes=1 backend_options.num_rdma_bytes=1GiB", "buffer_unused"),
        (
            "deepep",
            f"{COMBINE}.num_sms=24 {COMBINE}.num_max_rdma_chunked_send_tokens=12",
            "num_sms",
        ),
        ("deepep", "env.NVSHMEM_IBGDA_NUM_RC_PER_PE=4", "overwritten_setting"),
        ("deepep", "topology.nodes=1 env.NVSHMEM_IBGDA_NUM_RC_PER_PE=4", ""),
        ("deepep-ll", "topology.nodes=9", "experts_per_rank"),
        ("deepep-ll", "topology.nodes=9 model.redundant_experts=32", ""),
        ("deepep-ll", "topology.ranks_per_node=6 model.num_experts=384", "rank_count"),
        ("deepep-ll", "model.num_topk=12", "num_topk"),
        ("deepep-ll", "workload.tokens_per_rank=129 workload.max_tokens_per_rank=128", "capacity"),
        ("deepep-ll", "faults.0.kind=over_capacity faults.0.rank=1", "capacity"),
        ("deepep-ll", "workload.tokens_per_rank=511", ""),
        ("deepep-ll", "workload.tokens_per_rank=512", "qp_depth"),
        ("deepep-ll", "workload.tokens_per_rank=512 env.NVSHMEM_QP_DEPTH=2048", ""),
        ("deepep-ll", "workload.tokens_per_rank=2400 env.NVSHMEM_QP_DEPTH=8192", "buffer_int32"),
        ("deepep-ll", "topology.ranks_per_node=1 workload.tokens_per_rank=3", "capacity_alignment"),
        ("deepep-ll", "backend_options.num_qps_per_rank=15", "num_qps"),
        ("deepep-ll", "env.NVSHMEM_DISABLE_MNNVL=0", "overwritten_setting"),
        ("deepep-ll", "env.NVSHMEM_DISABLE_MNNVL=0 backend_options.allow_mnnvl=true", ""),
        ("deepep-v2", "model.hidden=2880", "hidden"),
        ("deepep-v2", "model.num_experts=2064", "num_experts"),
        ("deepep-v2", FOUR_RANKS_OF_512, "num_experts"),
        ("deepep-v2", f"{FOUR_RANKS_OF_512} backend_options.module=deep_ep_v25", ""),
        ("deepep-v2", "topology.nodes=64 model.num_experts=512", "rank_count"),
        ("deepep-v2", "workload.cuda_graph=true backend_options.do_cpu_sync=true", "capture"),
        ("deepep-v2", "workload.tokens_per_rank=131072", "gpu_memory"),
        ("nccl-ep", "model.dtype=fp8", ""),
        ("nccl-ep", "topology.nodes=16", "rank_count"),
        ("nccl-ep", "model.dtype=fp8-ue8m0", "scale_alignment"),
        ("nccl-ep", "model.dtype=fp8-ue8m0 model.hidden=6144", ""),
        ("nccl-ep", "model.hidden=2816", "hidden"),
        ("nccl-ep", "model.hidden=15872", ""),
        ("nccl-ep", "model.hidden=16384", "hidden"),
        ("nccl-ep", "model.num_topk=31", ""),
        ("nccl-ep", "model.num_topk=32", "num_topk"),
        ("nccl-ep", "backend_options.max_num_sms=19", ""),
        ("nccl-ep", "backend_options.max_num_sms=18", "num_experts"),
        ("nccl-ep", "backend_options.rdma_buffer_size=1MiB", "buffer_too_small"),
        ("nccl-ep", "backend_options.timeout=5s env.NCCL_EP_TIMEOUT_MS=9", "overwritten_setting"),
        ("nccl-ep", f"{HT} model.hidden=2816 model.num_topk=32", ""),
        ("nccl-ep", f"{HT} model.hidden=2816 model.dtype=fp8", "scale_alignment"),
        ("nccl-ep", f"{HT} workload.tokens_per_rank=8192", ""),
        ("nccl-ep", f"{HT} workload.tokens_per_rank=8193", "capacity_supported"),
        ("nccl-ep", f"{HT} {TWO_ON_A_NODE} workload.tokens_per_rank=3", "capacity_alignment"),
        ("nccl-ep", f"{HT} {TWO_ON_A_NODE} workload.tokens_per_rank=3 {ONE_DOMAIN}=4", ""),
        ("nccl-ep", f"{HT} {TWO_ON_A_NODE} model.redundant_experts=4", "num_experts"),
        (ONE_SIDED, "", "nvlink_domain"),
        (ONE_SIDED, f"{ONE_DOMAIN}=16 model.dtype=fp8-ue8m0", ""),
        (ONE_SIDED, "topology.nodes=1 model.num_topk=7", "num_topk"),
        (ONE_SIDED, "topology.nodes=1 faults.0.kind=over_capacity faults.0.rank=1", "capacity"),
        (ONE_SIDED, f"topology.nodes=64 {ONE_DOMAIN}=512 model.num_experts=512", "rank_count"),
    ],
)
def test_each_limit_is_predicted_on_its_wrong_side_only(backend, changes, limits):
    assert [violation.limit for violation in predict(scenario(backend, changes))] == limits.split()


@pytest.mark.parametrize(
    ("call", "nodes", "chunks", "fix"),
    [
        # DeepEP's own recommendations.
        ("combine", 2, (4, 288, 12, 128), None),
        ("combine", 3, (1, 288, 8, 128), None),
        ("combine", 16, (1, 560, 8, 128), None),
        # The defaults of its `Config`.
        ("combine", 1, (6, 256, 6, 256), None),
        ("combine", 2, (6, 256, 6, 256), "rdma_chunked_send_tokens to 12"),
        ("combine", 3, (6, 288, 7, 256), "rdma_chunked_send_tokens to 8"),
        ("combine", 4, (6, 256, 6, 256), None),
        ("dispatch", 2, (6, 256, 6, 256), None),
        ("combine", 2, (4, 255, 12, 128), "use 256"),
        ("combine", 2, (4, 64, 31, 128), None),
        ("combine", 2, (4, 64, 32, 128), "nvl_chunked_recv_tokens to 66"),
        ("combine", 2, (20, 64, 12, 128), None),
        ("combine", 2, (21, 64, 12, 128), "nvl_chunked_recv_tokens to 66"),
        # The RDMA receive chunk is first rounded up, here to 254.
        ("dispatch", 2, (6, 256, 127, 128), None),
        ("dispatch", 2, (6, 256, 128, 128), "send fewer"),
        ("dispatch", 1, (256, 256, 6, 128), "send fewer"),
    ],
)
def test_chunks_are_held_to_deepeps_assertions(call, nodes, chunks, fix):
    keys = [f"{path}_chunked_{way}" for path in ("nvl", "rdma") for way in ("send", "recv")]
    changes = [
        f"backend_options.deepep_config.normal_{call}.num_max_{key}_tokens={tokens}"
        for key, tokens in zip(keys, chunks, strict=True)
    ]
    made = scenario("deepep", f"topology.nodes={nodes} model.num_experts=384 {' '.join(changes)}")
    fixes = [one.fix for one in predict(made) if one.limit == "chunk_config"]
    assert [fix in said for said in fixes] == [True] if fix else not fixes


@pytest.mark.parametrize(
    ("backend", "changes", "timeout_s"),
    [
        ("nccl-ep", "", 100),
        ("nccl-ep", "backend_options.timeout=5s", 5),
        ("nccl-ep", "backend_options.timeout=5s env.NCCL_EP_TIMEOUT_MS=2500", 2.5),
        ("nccl-ep", "env.NCCL_EP_TIMEOUT_MS=0", 100),
        ("nccl-ep", HT, None),
        (ONE_SIDED, "", 300),
        (ONE_SIDED, "backend_options.timeout_sec=1500ms", 2),
    ],
)
def test_the_timeout_is_the_one_that_the_library_will_use(backend, changes, timeout_s):
    assert scenario(backend, changes).library_timeout_s == timeout_s


def test_an_option_that_high_throughput_would_ignore_is_refused():
    with pytest.raises(BadInput, match="enable_mask: is for algorithm: low_latency alone"):
        scenario("nccl-ep", f"{HT} backend_options.enable_mask=true")


def test_the_fix_makes_256_experts_fit_72_ranks():
    (violation,) = predict(scenario("deepep-ll", "topology.nodes=9"))
    assert violation.fix == "set model.redundant_experts to 32"


def test_the_low_latency_buffer_is_as_large_as_deepep_says():
    # Its hint adds up to 128 bytes of padding.
    assert 0 <= 1_908_410_496 - buffer_bytes(scenario("deepep-ll")) <= 128

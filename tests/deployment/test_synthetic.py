"""What each engine's flags mean for the synthetic ranks."""

import pytest

from stress.limits import predict
from stress.scenario.loading import load_scenario
from tests.deployment.initialising import SGLANG, VLLM, init

CHUNKS = '{"normal_dispatch": {"num_sms": 24}, "normal_combine": {"num_sms": 24}}'
SCHEDULER = "workload.scheduler"
CASES = [
    (
        f"{VLLM} -dp 16 --all2all-backend flashinfer_nvlink_one_sided --all2all-timeout-seconds 40 "
        "--max-num-batched-tokens 512",
        {
            "backend": "flashinfer-one-sided",
            "backend_options.timeout_sec": "40s",
            "topology.nvlink_domain": 16,
            "workload.max_tokens_per_rank": 512,
        },
    ),
    (
        f"{VLLM} -dp 16 --enable-eplb",
        {"workload.rebalance.every": 3000, "workload.rebalance.mode": "background"},
    ),
    (
        f"{VLLM} -dp 16 --enable-eplb "
        """--eplb-config '{"step_interval": 400, "use_async": false}'""",
        {"workload.rebalance.every": 400, "workload.rebalance.mode": "blocking"},
    ),
    (
        f"{SGLANG} --tp 8 --enable-eplb --eplb-rebalance-num-iterations 50",
        {"workload.rebalance.every": 50, "workload.rebalance.mode": "blocking"},
    ),
    (
        f"{VLLM} -dp 16 --max_num_batched_tokens=384 --max-num-seqs 64 --enable-dbo "
        """-sc '{"model": "a/glm-5", "num_speculative_tokens": 2}' """
        "--eplb-config.num_redundant_experts 32 --cudagraph-capture-sizes 8 64 192",
        {
            "workload.max_tokens_per_rank": 384,
            f"{SCHEDULER}.prefill_chunk": 384,
            f"{SCHEDULER}.max_num_seqs": 192,
            f"{SCHEDULER}.graph_buckets": [8, 64, 192],
            "workload.overlap": "two_batch",
            "model.redundant_experts": 32,
            "model.preset": "deepseek-v3",
            "model.dtype": "fp8",
        },
    ),
    (
        f"{VLLM} -dp 24 --enable-dbo --no-enable-dbo -cc.cudagraph_mode=NONE",
        {
            "workload.max_tokens_per_rank": 256,
            "workload.overlap": "none",
            "workload.cuda_graph": False,
            "model.redundant_experts": 8,
        },
    ),
    (
        "VLLM_ALL2ALL_BACKEND=deepep_low_latency vllm serve DeepSeek-R1 -ep -dp 8 "
        "--max-num-batched-tokens 8k",
        {"backend": "deepep-ll", "workload.max_tokens_per_rank": 256},
    ),
    (
        f"{VLLM} -tp 2 -dp 4 -pp 2 -n 2 --all2all-backend deepep_v2 --all2all-timeout-seconds 60 "
        "--max-num-batched-tokens 1K",
        {
            "topology.nodes": 1,
            "backend": "deepep-v2",
            "backend_options.num_gpu_timeout_secs": "60s",
            "workload.max_tokens_per_rank": 1024,
            f"{SCHEDULER}.attention_tp": 2,
        },
    ),
    (
        """vllm serve Qwen3-235B -ep -dp 8 --kv-transfer-config '{"kv_role": "kv_consumer"}'""",
        {"backend": "nccl", "route": "allgather", "workload.tokens_per_rank": 1024},
    ),
    (
        f"{SGLANG} --tp 16 --dp 8 --enable-dp-attention --nnode 2 --chunked-prefill 32768 "
        "--max-running-requests 256 --speculative-num-draft-tokens 4 --cuda-graph-bs 8 32 "
        "--ep-num-redundant-experts 16 --enable-two-batch-overlap",
        {
            "backend": "deepep-auto",
            "topology.nodes": 2,
            f"{SCHEDULER}.attention_tp": 2,
            f"{SCHEDULER}.prefill_chunk": 4096,
            f"{SCHEDULER}.max_num_seqs": 128,
            f"{SCHEDULER}.graph_buckets": [32, 128],
            "model.redundant_experts": 16,
            "workload.overlap": "two_batch",
        },
    ),
    (
        f"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=256 {SGLANG} --tp 8 --attn-dp-size 8 "
        "--deepep-mode low_latency --disaggregation-mode decode --max-running-requests 1600 "
        "--deepep-dispatcher-output-dtype bf16",
        {
            "backend": "deepep-ll",
            "workload.max_tokens_per_rank": 256,
            "workload.tokens_per_rank": 200,
            "workload.cuda_graph": True,
            "model.dtype": "bf16",
        },
    ),
    (
        f"{SGLANG} --tp 8 --dp-size 2 --deepep-mode normal --deepep-config '{CHUNKS}' "
        "--disaggregation-mode prefill",
        {
            "backend": "deepep",
            "topology.nodes": 1,
            "backend_options.deepep_config.normal_combine.num_sms": 24,
            f"{SCHEDULER}.attention_tp": 8,
            "workload.requests.output.tokens": 1,
            "workload.cuda_graph": False,
        },
    ),
    (
        f"{SGLANG} --tp 8 --attention-data-parallel-size 8 "
        """--cuda-graph-config '{"decode": {"max_bs": 10}, "prefill": {"max_bs": 512}}'""",
        {f"{SCHEDULER}.attention_tp": 1, f"{SCHEDULER}.graph_buckets": [1, 2, 4, 8, 10]},
    ),
    (f"{SGLANG} --tp 8 --cuda-graph-backend-decode disabled", {"workload.cuda_graph": False}),
    (
        f"{SGLANG} --tp 8 --deepep-config /configs/chunks.json --disable-decode-cuda-graph",
        {"backend_options.deepep_config.normal_dispatch.num_sms": 24, "workload.cuda_graph": False},
    ),
]


@pytest.mark.parametrize(("command", "expected"), CASES, ids=range(len(CASES)))
def test_flags_are_carried(tmp_path, command, expected):
    written = init(tmp_path, command, chunks_json=CHUNKS)
    assert {key: written[key] for key in expected} == expected
    assert predict(load_scenario(tmp_path / "out.yaml", ["workload.steps=30"])) == []


def test_a_back_end_that_stands_in_says_so(tmp_path):
    written = init(tmp_path, f"{VLLM} -dp 8 --all2all-backend nixl_ep")
    assert written.says(
        "assumed", "backend = deepep-ll: a stand-in, since there is no back end for nixl_ep"
    )

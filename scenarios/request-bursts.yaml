name: request-bursts
description: Bursts of requests of very different lengths, on attention groups of two ranks.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
route: allgather
model: {preset: deepseek-v3, hidden: 256, layers: 2, num_experts: 32, intermediate: 64,
        heads: 2, q_rank: 64, kv_rank: 64, nope_dim: 32, rope_dim: 16, v_dim: 32}
workload:
  steps: 60
  requests:
    burst: {size: 24, every: 20}
    prompt: {kind: lognormal, median: 100, max: 4000}
    output: {kind: uniform, max: 24}
  scheduler: {preset: vllm, attention_tp: 2, prefill_chunk: 512, max_num_seqs: 16}

name: long-prompt
description: Rank 1 prefills 16,000 tokens while its peers wait. That is load, and no straggler.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 256, layers: 2, num_experts: 32, intermediate: 64,
        heads: 2, q_rank: 64, kv_rank: 64, nope_dim: 32, rope_dim: 16, v_dim: 32}
workload:
  steps: 24
  requests: {rate: 1, prompt: 32, output: 16}
  scheduler: {preset: sglang, prefill_chunk: 1024}
faults:
  - {kind: long_context, rank: 1, step: 4, tokens: 16000}
expect: {stragglers: []}

name: length-ladder
description: Prompts at and around each power of two up to 2,048, with idle ranks between them.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 256, layers: 2, num_experts: 32, intermediate: 64,
        heads: 2, q_rank: 64, kv_rank: 64, nope_dim: 32, rope_dim: 16, v_dim: 32}
workload:
  steps: 40
  requests: {burst: {size: 1, every: 1}, prompt: {kind: ladder, max: 2049}, output: 2}
  scheduler: {preset: sglang, prefill_chunk: 2048}

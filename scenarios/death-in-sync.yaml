name: death-in-sync
description: Rank 2 is killed as it comes to sync.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 256, layers: 2, num_experts: 32, intermediate: 64,
        heads: 2, q_rank: 64, kv_rank: 64, nope_dim: 32, rope_dim: 16, v_dim: 32}
workload:
  steps: 10
  requests: {rate: 2, prompt: 64, output: 8}
  scheduler: {preset: sglang}
faults:
  - {kind: kill, rank: 2, step: 5, phase: sync}
expect: {failure: process_died, phase: sync, culprit: {rank: 2}}

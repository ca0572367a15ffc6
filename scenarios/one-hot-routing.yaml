name: one-hot-routing
description: Every token chooses the same eight experts, all on rank 0. Nobody is to blame.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload:
  steps: 20
  tokens_per_rank: 128
  routing: {kind: hot_experts, experts: [0, 1, 2, 3, 4, 5, 6, 7], share: 1}
expect: {stragglers: []}

name: slow-rank
description: Rank 0 is hot and rank 3 is late from step 5 on. Only rank 3 is a straggler.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload:
  steps: 20
  tokens_per_rank: 64
  routing: {kind: hot_rank, rank: 0, share: 0.95}
faults:
  - {kind: delay, rank: 3, step: 5, until_step: 19, duration: 100ms}
expect: {stragglers: [3]}

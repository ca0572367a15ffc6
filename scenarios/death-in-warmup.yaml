name: death-in-warmup
description: Rank 2 is killed as it comes to warmup.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload: {steps: 10, tokens_per_rank: 64}
faults:
  - {kind: kill, rank: 2, phase: warmup}
expect: {failure: process_died, phase: warmup, culprit: {rank: 2}}

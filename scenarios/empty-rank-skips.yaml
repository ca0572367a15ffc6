name: empty-rank-skips
description: Rank 1 has no tokens and leaves out a dispatch that its peers make.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload: {steps: 10, tokens_per_rank: [64, 0, 64, 64]}
deadlines: {step: 5s}
faults:
  - {kind: skip, rank: 1, step: 5}
expect: {failure: dp_batch_mismatch, step: 5, culprit: {rank: 1}}

name: frozen-rank
description: Two nodes of four CPU ranks under skew. Rank 5 freezes, and must be named.
seed: 1
topology: {nodes: 2, ranks_per_node: 4}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload:
  steps: 200
  tokens_per_rank: 128
  routing: {kind: zipf, alpha: 1.2}
deadlines: {step: 3s}
faults:
  - {kind: freeze, rank: 5, step: 20, phase: dispatch}
expect: {failure: stall, culprit: {rank: 5}}

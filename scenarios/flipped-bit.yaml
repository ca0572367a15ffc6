name: flipped-bit
description: Rank 2 sends one wrong bit. The row and its sender must be named.
topology: {nodes: 2, ranks_per_node: 2}
model: {preset: qwen3-235b, hidden: 512, layers: 2, dtype: fp8}
workload: {steps: 20, tokens_per_rank: 64}
faults:
  - {kind: corrupt, rank: 2, step: 10, layer: 1}
expect: {failure: wrong_result, culprit: {rank: 2}}

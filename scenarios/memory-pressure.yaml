name: memory-pressure
description: Rank 1 fills its GPU, and the next allocation fails.
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-ll
model: {preset: deepseek-v3, layers: 2, num_experts: 32}
workload: {steps: 10, tokens_per_rank: 128}
faults:
  - {kind: fill_memory, rank: 1, step: 5}
expect: {failure: out_of_memory, culprit: {rank: 1}}

name: capacity-plus-one
description: Rank 1 hands the low-latency kernels 129 tokens at a capacity of 128.
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-ll
model: {preset: deepseek-v3, layers: 2, num_experts: 32}
workload: {steps: 10, tokens_per_rank: 128}
faults:
  - {kind: over_capacity, rank: 1, step: 5, extra: 1}
expect: {failure: ep_assertion, culprit: {rank: 1}}

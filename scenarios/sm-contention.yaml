name: sm-contention
description: Another kernel holds every SM of rank 1 for a while. The rows must stay right.
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-ll
model: {preset: deepseek-v3, layers: 2, num_experts: 32}
workload: {steps: 20, tokens_per_rank: 128}
faults:
  - {kind: sm_contention, rank: 1, step: 5, until_step: 10, duration: 200ms}

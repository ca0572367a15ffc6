name: incident-003-control
description: >-
  Control of the real bug incident-003. With no guard page the stray read finds other memory, and
  every version is clean.
reproduction: real_bug
seed: 1
topology: {nodes: 1, ranks_per_node: 1}
backend: nccl
route: allgather
model: {preset: glm-5, layers: 1, num_experts: 16}
workload:
  steps: 8
  requests: {burst: {size: 8}, prompt: 56, output: 16}
  scheduler: {preset: sglang, max_num_seqs: 8}
  compute: {indexer: deepgemm}

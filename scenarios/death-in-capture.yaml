name: death-in-capture
description: Rank 1 is killed as it comes to graph capture.
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-ll
model: {preset: deepseek-v3, layers: 2, num_experts: 32}
workload: {steps: 10, tokens_per_rank: 128, cuda_graph: true}
faults:
  - {kind: kill, rank: 1, phase: graph_capture}
expect: {failure: process_died, phase: graph_capture, culprit: {rank: 1}}

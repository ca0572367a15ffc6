name: incident-000-control
description: Control of the injected incident-000. The same capture and steps with no fault.
reproduction: injected
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: nccl
route: allgather
model: {preset: deepseek-v3, layers: 1}
workload:
  steps: 8
  cuda_graph: true
  requests: {burst: {size: 8}, prompt: 256, output: 16}
  scheduler: {preset: sglang, max_num_seqs: 8}

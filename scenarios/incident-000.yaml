# The report names no cause. This shows that one earlier asynchronous fault is enough to give it.
name: incident-000
description: >-
  Injected. An attention kernel faults unseen in the warm-up of graph capture, and cuBLAS fails in
  the bmm after it. The rerun names the kernel.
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
faults:
  - {kind: illegal_address, rank: 1, phase: graph_capture, operation: attention.decode}
expect: {failure: cublas_failure, phase: graph_capture, operation: attention.decode}

# The bug is real. That it is the one behind the report is inferred from the model and the version.
name: incident-003
description: >-
  Real bug. The paged logits of sgl-deep-gemm 0.1.0 read one past the context lengths, into a guard
  page. On 0.1.2 the run is clean, so the expectation fails.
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
guard_pages: true
expect: {failure: illegal_address, operation: attention.indexer}

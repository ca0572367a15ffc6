name: incident-001-kernels
description: >-
  DeepEP's own cross-node kernels on one GPU, with one metadata write from rank 12 to rank 4 lost.
  It ends when DeepEP times out, which takes 100 s.
reproduction: injected
seed: 1
topology: {nodes: 2, ranks_per_node: 8, rdma: soft}
backend: deepep
model: {preset: deepseek-v3, hidden: 2048, layers: 1}
workload: {steps: 4, tokens_per_rank: 256}
# DeepEP is to speak first, in SGLang's build too. On a shared GPU, its traps take seconds to show.
deadlines: {step: 20m, linger: 15s}
faults:
  # A channel's first write in a dispatch is its metadata, and channel 4 has queue pair 4.
  - {kind: rdma_drop, from_rank: 12, to_rank: 4, qps: [4], op: write, step: 2, phase: dispatch}
expect: {failure: ep_timeout, step: 2, culprit: {link: [0, 1], ranks: [4, 12]}}

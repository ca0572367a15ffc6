name: incident-002-control
description: >-
  Control of the injected incident-002. A real prefill of 131,072 tokens at DeepSeek-R1 shapes, in
  chunks of keys that int32 can count.
reproduction: injected
seed: 1
topology: {nodes: 1, ranks_per_node: 1}
backend: nccl
route: allgather
model: {preset: deepseek-r1, layers: 1}
workload:
  steps: 17
  requests: {rate: 0}
  scheduler: {preset: sglang, prefill_chunk: 8192, kv_chunk: 65536}
deadlines: {step: 60s}
faults:
  - {kind: long_context, rank: 0, step: 0, tokens: 131072}

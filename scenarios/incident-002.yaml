# `epstress check incident-002` predicts the overflow, and finds none with --set model.heads=16.
name: incident-002
description: >-
  Injected. At step 16 a prefill expands 131,072 cached tokens for 128 heads, and the driver is
  given the TMA stride that an int32 count of their elements becomes.
reproduction: injected
seed: 1
topology: {nodes: 1, ranks_per_node: 1}
backend: nccl
route: allgather
model: {preset: deepseek-r1, layers: 1}
workload:
  steps: 17
  requests: {rate: 0}
  scheduler: {preset: sglang, prefill_chunk: 8192, kv_chunk: 131072}
deadlines: {step: 60s}
faults:
  - {kind: long_context, rank: 0, step: 0, tokens: 139264}
  - {kind: tma_descriptor, rank: 0, step: 16, phase: attention, stride: 2305843007066210304}
expect: {failure: tma_descriptor, step: 16, phase: attention}

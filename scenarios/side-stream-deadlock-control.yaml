name: side-stream-deadlock-control
description: >-
  Control of the real bug side-stream-deadlock. Every rank starts its all-gather after dispatch, as
  DeepEP's authors advise one order for all, and the run is clean.
reproduction: real_bug
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-ll
model: {preset: deepseek-v3, layers: 1}
env: {NCCL_MIN_CTAS: 16, NCCL_MAX_CTAS: 16, CUDA_DEVICE_MAX_CONNECTIONS: 32}
workload:
  steps: 50
  tokens_per_rank: 32
  side_traffic: {operations: all_gather, size: 4MiB, when: after}
deadlines: {step: 5s, linger: 0s}

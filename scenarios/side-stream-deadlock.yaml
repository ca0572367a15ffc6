# https://github.com/deepseek-ai/DeepEP/issues/496
name: side-stream-deadlock
description: >-
  Real bug, with no fault. Even ranks start an all-gather on a side stream before a low-latency
  dispatch, and odd ranks after it. The all-gather holds SMs that dispatch needs in order to start.
reproduction: real_bug
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-ll
# With 256 experts, dispatch needs 128 SMs at once, and a Hopper GPU has 132.
model: {preset: deepseek-v3, layers: 1}
# Over NVLink NCCL takes this many SMs by itself, but fewer between ranks that share a GPU.
# With few connections two streams may share a queue, and deadlock with no lack of SMs.
env: {NCCL_MIN_CTAS: 16, NCCL_MAX_CTAS: 16, CUDA_DEVICE_MAX_CONNECTIONS: 32}
workload:
  steps: 50
  tokens_per_rank: 32
  side_traffic: {operations: all_gather, size: 4MiB, when: [before, after]}
deadlines: {step: 5s, linger: 0s}
expect: {failure: stall, phase: dispatch}

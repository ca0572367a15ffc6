name: low-latency-race-hunt
description: Ten minutes of replayed low-latency rounds at full capacity on one 8-GPU host.
topology: {nodes: 1, ranks_per_node: 8}
backend: deepep-ll
require: {gpus: 8}
model: {preset: deepseek-v3, dtype: fp8, layers: 4}
workload:
  duration: 10m
  tokens_per_rank: 128
  routing: {kind: zipf, alpha: 0.8, group_limited: true}
  overlap: two_batch
  cuda_graph: true

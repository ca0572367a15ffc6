name: two-hosts-rdma
description: DeepEP's normal kernels on 2 hosts of 8 GPUs. It fails unless the rows went over RDMA.
topology: {nodes: 2, ranks_per_node: 8}
backend: deepep
require: {hosts: 2, gpus: 16, transport: rdma}
model: {preset: deepseek-v3, layers: 4, dtype: fp8}
workload:
  duration: 1m
  tokens_per_rank: 4096
  routing: {kind: zipf, alpha: 1.2}

name: one-nvlink-domain
description: DeepEP's low-latency kernels on 4 GB200 hosts. It fails unless the rows went over NVLink.
topology: {nodes: 4, ranks_per_node: 4, nvlink_domain: 72}
backend: deepep-ll
backend_options: {allow_mnnvl: true}
require: {hosts: 4, gpus: 16, transport: nvlink}
model: {preset: deepseek-v3, layers: 4, dtype: fp8}
workload:
  duration: 1m
  tokens_per_rank: 128
  routing: {kind: zipf, alpha: 1.2}

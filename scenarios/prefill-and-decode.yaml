name: prefill-and-decode
description: DeepEP changes between its normal and its low-latency kernels as requests come.
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-auto
model: {preset: deepseek-v3, layers: 2, num_experts: 32, dtype: fp8}
workload:
  steps: 60
  cuda_graph: true
  requests: {rate: 0.3, prompt: {kind: lognormal, median: 1000, max: 20000}, output: 32}
  scheduler: {preset: sglang, max_num_seqs: 16}

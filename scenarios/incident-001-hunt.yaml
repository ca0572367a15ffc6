# Not yet run on a real cluster. It needs two hosts of 8 GPUs, RDMA and DeepEP.
name: incident-001-hunt
description: >-
  A hunt for the real bug behind incident-001, not yet run on a real 2 x 8 cluster. No faults:
  DeepEP's cross-node kernels in a tight loop over boundary shapes.
reproduction: real_bug
hunt: [ep_timeout, launch_failure, stall]
seed: 1
topology: {nodes: 2, ranks_per_node: 8}
backend: deepep
require: {hosts: 2, gpus: 16}
model: {preset: deepseek-v3, layers: 8, dtype: fp8}
workload:
  duration: 10m
  routing: group_limited
  # Each request is one batch, and its rank has no tokens until the next. So every step mixes empty
  # ranks with batches on both sides of a power of two, and channels with and without tokens.
  requests: {rate: 12, prompt: {kind: ladder, max: 8192}, output: 1}
  scheduler: {preset: sglang, prefill_chunk: 8192, max_num_seqs: 1, padding: sum}
  compute: {attention: none, gemm: none, rerun: false}
# Longer than DeepEP's own timeout, whose lines are the evidence.
deadlines: {step: 130s}

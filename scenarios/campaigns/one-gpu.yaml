name: one-gpu
description: Five minutes of DeepEP's low-latency and normal kernels, with two ranks on one GPU.
seed: 1
topology: {nodes: 1, ranks_per_node: 2, share_gpus: true}
backend: deepep-ll
model: {hidden: 2048, layers: 2, num_experts: 32, num_topk: 8}
workload: {steps: 20, max_tokens_per_rank: 128}
deadlines: {step: 20s}
soak:
  duration: 5m
  stall_deadline: 5s
  vary:
    backend: [deepep-ll, deepep]
    model.dtype: [bf16, fp8]
    workload.steps: [8, 48]
    workload.max_tokens_per_rank: [2, 64, 128]
    workload.cuda_graph: [true, false]
    workload.overlap: [none, two_batch]
    workload.routing: [uniform, zipf, hot_rank]
  batches: {full: 1, single: 1, empty: 1, one_empty: 1, ragged: 1}
  # A kernel's fault makes the kernels of the other rank on the card time out, so there is none.
  faults:
    none: 3
    delay: {duration: {min: 10ms, max: 200ms}}
    sm_contention: {duration: {min: 10ms, max: 200ms}}
    kill: 1
    hang: 1
    corrupt: 1
  coverage: {trials: 6, values: 80%}

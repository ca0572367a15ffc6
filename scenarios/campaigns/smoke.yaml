name: smoke
description: A minute of small shapes, edge batches and rank faults, on CPUs.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {hidden: 256, layers: 2, num_experts: 32, num_topk: 4, intermediate: 64,
        heads: 2, q_rank: 64, kv_rank: 64, nope_dim: 32, rope_dim: 16, v_dim: 32}
workload: {steps: 16, max_tokens_per_rank: 160}
deadlines: {step: 8s, warmup: 8s}
soak:
  duration: 1m
  stall_deadline: 3s
  vary:
    model.dtype: [bf16, fp8]
    model.hidden: [128, 256, 512]
    model.layers: {min: 1, max: 3}
    model.num_topk: {min: 1, max: 8}
    route: [direct, rail, allgather]
    workload.overlap: {values: [none, two_batch], weights: [2, 1]}
    workload.routing: [uniform, group_limited, zipf, hot_experts, hot_rank, moving_hotspot]
    workload.side_traffic:
      values: [null, {operations: [all_gather, all_reduce, send_recv], size: 1KiB, when: [before, after, during]}]
      weights: [3, 1]
    workload.rebalance:
      values: [null, {first_step: 2, every: 16}, {first_step: 2, every: 16, mode: background}]
      weights: [4, 1, 1]
  cases:
    fixed:
      weight: 5
      vary:
        workload.steps: {min: 1, max: 65}
        workload.max_tokens_per_rank: {min: 2, max: 65}
    requests:
      set:
        workload.steps: 16
        workload.max_tokens_per_rank: 64
        workload.requests: {rate: 2, prompt: {kind: uniform, max: 128}, output: {kind: uniform, max: 8}}
        workload.scheduler: {prefill_chunk: 64, max_num_seqs: 8}
      vary:
        workload.scheduler.preset: [vllm, sglang]
  batches: {full: 1, below_full: 2, power_of_two: 2, single: 1, empty: 0.5,
            one_full: 1, one_empty: 1, lone: 0.5, ragged: 1}
  faults:
    none: 10
    delay: {weight: 2, duration: {min: 1ms, max: 100ms}}
    pause: {kind: freeze, duration: {min: 10ms, max: 500ms}}
    kill: 2
    freeze: 0.5
    hang: 0.5
    skip: 1
    corrupt: 1
    late_switch: 0.5
  coverage: {trials: 8, values: 75%}

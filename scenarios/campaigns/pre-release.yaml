name: pre-release
description: Eight hours of DeepEP's decode, prefill and serving paths on 2 x 8 GPUs.
seed: 1
topology: {nodes: 2, ranks_per_node: 8}
backend: deepep-ll
model: {preset: deepseek-v3, layers: 4, dtype: fp8}
workload: {steps: 2000, max_tokens_per_rank: 128, cuda_graph: true, routing: group_limited}
deadlines: {step: 30s}
soak:
  duration: 8h
  stall_deadline: 15s
  grace: 20s
  long_life: 25%
  vary:
    model.dtype: {values: [fp8, fp8-ue8m0, bf16], weights: [2, 1, 1]}
    model.redundant_experts: [0, 32]
    model.layers: {min: 1, max: 8}
    workload.overlap: [none, two_batch]
    workload.routing:
      - uniform
      - group_limited
      - {kind: zipf, alpha: 0.8, group_limited: true}
      - {kind: zipf, alpha: 2, group_limited: true}
      - {kind: hot_experts, experts: 8, group_limited: true}
      - {kind: hot_rank, group_limited: true}
      - {kind: hot_node, group_limited: true}
      - {kind: moving_hotspot, group_limited: true}
    # One thread block leaves dispatch its SMs. With more, see side-stream-deadlock.
    workload.side_traffic:
      weights: [5, 1, 1, 1]
      values:
        - null
        - {operations: all_gather, size: 64KiB, when: before, max_ctas: 1}
        - {operations: [all_reduce, reduce_scatter], size: 256KiB, when: during, max_ctas: 1}
        - {operations: [all_to_all, send_recv, copy], size: 256KiB, when: after, max_ctas: 1}
    workload.rebalance:
      weights: [3, 1, 1]
      values:
        - null
        - {first_step: 8, every: 200, mode: blocking, expert_size: 4MiB}
        - {first_step: 8, every: 500, mode: background, expert_size: 256KiB}
    workload.idle:
      weights: [8, 1, 1]
      values:
        - null
        - {first_step: 4, every: 100, duration: 50ms}
        - {first_step: 12, every: 20k, duration: 40s}
  cases:
    decode:
      weight: 5
      vary:
        workload.steps: {min: 16, max: 20k}
        workload.max_tokens_per_rank: {min: 4, max: 256, multiple_of: 4}
        workload.cuda_graph: {values: [true, false], weights: [3, 1]}
        backend_options.return_recv_hook: [true, false]
    prefill:
      weight: 3
      set: {backend: deepep, workload.cuda_graph: false}
      vary:
        workload.steps: {min: 16, max: 1000}
        workload.max_tokens_per_rank: {min: 1, max: 4096}
        backend_options.num_sms: [20, 24]
        backend_options.async_finish: [true, false]
    serving:
      weight: 2
      set:
        backend: deepep-auto
        workload.steps: 300
        workload.scheduler: {preset: sglang, max_num_seqs: 64}
        workload.requests: {output: {kind: lognormal, median: 64, max: 512}}
      vary:
        workload.cuda_graph: [true, false]
        workload.requests.rate: {min: 0.1, max: 4.0}
        workload.requests.prompt:
          - {kind: lognormal, median: 1000, max: 32k}
          - {kind: ladder, max: 16k}
        workload.scheduler.idle_batch: [empty, dummy]
    # Even and odd ranks order dispatch and a collective differently.
    crossed:
      weight: 1
      set:
        env.CUDA_DEVICE_MAX_CONNECTIONS: "32"
        workload.side_traffic: {operations: all_gather, when: [before, after], max_ctas: 1}
      vary:
        workload.cuda_graph: [true, false]
    # It needs DeepEP 2: --set soak.cases.elastic.weight=3
    elastic:
      weight: 0
      set: {backend: deepep-v2}
      vary:
        workload.steps: {min: 16, max: 5000}
        workload.max_tokens_per_rank: {min: 1, max: 1024}
        workload.cuda_graph: [true, false]
  batches: {full: 3, below_full: 1, power_of_two: 1, single: 1, empty: 0.5,
            one_full: 1, one_empty: 2, lone: 1, ragged: 3}
  faults:
    none: 12
    delay: {weight: 3, duration: {min: 1ms, max: 1s}}
    pause: {kind: freeze, weight: 2, duration: {min: 100ms, max: 5s}}
    sm_contention: {weight: 2, duration: {min: 1ms, max: 500ms}}
    compile: {weight: 2, duration: {min: 100ms, max: 8s}}
    long_context: {tokens: {min: 1000, max: 32768}}
    kill: 2
    freeze: 1
    hang: 1
    skip: 1
    corrupt: 1
    late_switch: 1
    trap: 1
    illegal_address: 1
    over_capacity: 0.5
    kill_node: 0.5
  coverage: {trials: 200, each: 2, pairs: 50%, inconclusive: 1%}

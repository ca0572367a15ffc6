name: cross-node-one-gpu
description: >-
  Five minutes of DeepEP's cross-node kernels on one GPU, over the soft NIC, under deliveries that a
  healthy fabric could make. Whatever fails here is the library's fault.
seed: 1
topology: {nodes: 2, ranks_per_node: 8, rdma: soft}
backend: deepep
rdma_schedule: adversarial
model: {hidden: 2048, layers: 1, num_experts: 64, num_topk: 8}
workload: {steps: 8, max_tokens_per_rank: 64}
# The soft NIC's counters say more than DeepEP's timeout would, 100 s later.
deadlines: {step: 8s, linger: 0}
soak:
  duration: 5m
  vary:
    model.dtype: [bf16, fp8]
    workload.overlap: {values: [none, two_batch], weights: [3, 1]}
    workload.cuda_graph: {values: [false, true], weights: [3, 1]}
    workload.routing: {values: [uniform, zipf, hot_node], weights: [2, 1, 1]}
  cases:
    # A batch of several times the rings' size makes them wrap, and senders wait for credits.
    normal:
      weight: 2
      vary:
        workload.max_tokens_per_rank: {values: [256, 4096], weights: [1, 3]}
    normal with small rings:
      weight: 3
      set:
        backend_options.num_sms: 4
        backend_options.deepep_config:
          normal_dispatch: &small_rings
            num_sms: 4
            num_max_nvl_chunked_send_tokens: 8
            num_max_nvl_chunked_recv_tokens: 128
            num_max_rdma_chunked_send_tokens: 16
            num_max_rdma_chunked_recv_tokens: 32
          normal_combine: *small_rings
      vary:
        workload.max_tokens_per_rank: [192, 256]
    low latency:
      weight: 2
      set: {backend: deepep-ll, workload.steps: 12}
      vary:
        workload.max_tokens_per_rank: [4, 128]
        backend_options.return_recv_hook: [true, false]
        backend_options.allow_nvlink_for_low_latency_mode: [true, false]
    both modes:
      set:
        backend: deepep-auto
        workload.steps: 10
        workload.max_tokens_per_rank: 32
        workload.requests: {rate: 0.3, prompt: 200, output: 3}
    # DeepEP 2 alone has these kernels. To add them: --set soak.cases.hybrid.weight=2
    hybrid:
      weight: 0
      set: {backend: deepep-v2, topology.ranks_per_node: 2, workload.steps: 24}
      vary:
        workload.max_tokens_per_rank: [64, 1024]
  batches: {full: 1, one_full: 2, one_empty: 1, ragged: 2}
  faults:
    none: 6
    delay: {duration: {min: 10ms, max: 300ms}}
    rdma_stall: {duration: {min: 100ms, max: 1s}}
  coverage: {trials: 8, values: 70%}

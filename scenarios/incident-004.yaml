name: incident-004
description: >-
  Modelled. Under vLLM's old rule, each idle rank takes its padded dummy batch for 8,192 requests
  while one rank prefills 130,000 tokens.
reproduction: modelled
seed: 1
topology: {nodes: 1, ranks_per_node: 8}
backend: gloo
route: allgather
model:
  {hidden: 32, layers: 1, num_experts: 16, num_topk: 2, intermediate: 16,
   heads: 1, q_rank: 16, kv_rank: 16, nope_dim: 8, rope_dim: 8, v_dim: 16}
workload:
  steps: 16
  requests: {rate: 0}
  scheduler: {preset: vllm, max_num_seqs: 512, dummy_requests: padded}
deadlines: {step: 60s}
faults:
  - {kind: long_context, rank: 0, step: 0, tokens: 130000}
expect: {failure: dp_batch_mismatch, step: 0, phase: sync}

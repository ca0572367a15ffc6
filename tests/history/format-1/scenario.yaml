name: small-freeze
seed: 1
topology:
  nodes: 2
  ranks_per_node: 2
  colocate: false
  share_gpus: false
  labels: {}
backend: gloo
backend_options: {}
route: direct
env: {}
require: {}
model: {hidden: 128, layers: 2, num_experts: 16, redundant_experts: 0, num_topk: 4, groups: 4, topk_groups: 4,
  dtype: bf16, intermediate: 2048, shared_experts: 1, attention: mla, heads: 128, q_rank: 1536, kv_rank: 512,
  nope_dim: 128, rope_dim: 64, v_dim: 128, kv_heads: 8, head_dim: 128}
workload:
  steps: 8
  tokens_per_rank: 16
  routing: {group_limited: false, kind: zipf, alpha: 1.2}
  overlap: none
  cuda_graph: false
  check_every: 1
guard_pages: false
deadlines: {placement: 120s, startup: 120s, warmup: 300s, step: 2s}
faults:
- {kind: freeze, rank: 3, step: 4, layer: 0, phase: dispatch}
expect: {}

name: requests
seed: 1
topology: {ranks_per_node: 2}
model: {hidden: 128, layers: 1, num_experts: 4, num_topk: 2, intermediate: 64,
        heads: 2, q_rank: 64, kv_rank: 64, nope_dim: 32, rope_dim: 16, v_dim: 32}
workload:
  steps: 6
  requests: {rate: 2, prompt: {kind: uniform, max: 32}, output: {kind: uniform, max: 4}}
  scheduler: {preset: vllm, prefill_chunk: 32, max_num_seqs: 4}

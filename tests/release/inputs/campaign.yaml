name: campaign
seed: 1
topology: {ranks_per_node: 2}
model: {hidden: 128, layers: 1, num_experts: 4, num_topk: 2}
workload: {steps: 6, max_tokens_per_rank: 8}
soak:
  vary:
    model.dtype: [bf16, fp8]
  batches: {full: 1, ragged: 1}
  faults: {none: 1, kill: 1}
  coverage: {values: 50%}

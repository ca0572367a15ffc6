# The kill is expected to end in a stall, which it does not, so the soak has a finding.
name: failing-campaign
seed: 1
topology: {ranks_per_node: 2}
model: {hidden: 128, layers: 1, num_experts: 4, num_topk: 2}
workload: {steps: 6, max_tokens_per_rank: 8}
soak:
  vary:
    model.dtype: [bf16, fp8]
  faults:
    none: 1
    kill: {step: 2, phase: dispatch, expect: {failure: stall}}

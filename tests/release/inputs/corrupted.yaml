name: corrupted
seed: 1
topology: {ranks_per_node: 2}
model: {hidden: 128, layers: 1, num_experts: 4, num_topk: 2, dtype: fp8}
workload: {steps: 6, tokens_per_rank: [8, 5], routing: {kind: zipf, alpha: 1.2}}
faults: [{kind: corrupt, rank: 1, step: 2}]

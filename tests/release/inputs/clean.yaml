name: clean
seed: 1
topology: {ranks_per_node: 2}
model: {hidden: 128, layers: 1, num_experts: 4, num_topk: 2}
workload: {steps: 6, tokens_per_rank: 8}

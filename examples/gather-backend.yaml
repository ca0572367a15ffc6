name: gather-backend
backend: examples.gather_backend:Gather
topology: {ranks_per_node: 4}
model: {hidden: 256, num_experts: 16, num_topk: 4}
workload: {steps: 50, tokens_per_rank: [32, 0, 7, 32]}

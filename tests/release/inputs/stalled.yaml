name: stalled
seed: 1
topology: {nodes: 2, ranks_per_node: 1}
model: {hidden: 128, layers: 1, num_experts: 4, num_topk: 2}
workload: {steps: 6, tokens_per_rank: 8}
deadlines: {step: 3s}
faults: [{kind: freeze, rank: 1, step: 3, phase: combine}]
expect: {failure: stall, culprit: {rank: 1}}

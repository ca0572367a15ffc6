name: late-switch
description: The experts are rebalanced beside side traffic, and rank 2 keeps the old map for one step.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2, redundant_experts: 32}
workload:
  steps: 30
  tokens_per_rank: 32
  routing: zipf
  side_traffic: {operations: all_gather, when: [before, after]}
  rebalance: {every: 10}
faults:
  - {kind: late_switch, rank: 2, step: 20}
expect: {failure: wrong_result, culprit: {rank: 2}}

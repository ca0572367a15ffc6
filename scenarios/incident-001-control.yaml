name: incident-001-control
description: Control of the injected incident-001. The same two nodes with no message dropped.
reproduction: injected
seed: 1
topology: {nodes: 2, ranks_per_node: 8}
backend: gloo
route: rail
model: {preset: deepseek-v3, hidden: 256, layers: 1}
workload: {steps: 6, tokens_per_rank: 32, routing: group_limited}

name: killed-node
description: Node 1 dies between dispatch and combine, and must be named rather than its victims.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload: {steps: 20, tokens_per_rank: 32}
deadlines: {step: 3s}
faults:
  - {kind: kill_node, node: 1, step: 5, phase: combine}
expect: {culprit: {node: 1}}

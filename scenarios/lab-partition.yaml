name: lab-partition
description: For `epstress lab --nodes 4`. The link between nodes 1 and 2 is cut, and must be named.
seed: 1
topology: {nodes: 4, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload: {steps: 20, tokens_per_rank: 32}
deadlines: {step: 3s}
faults:
  - {kind: partition, link: [1, 2], step: 5}
expect: {failure: stall, culprit: {link: [1, 2]}}

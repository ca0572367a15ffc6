name: warmup-skew
description: Rank 2 warms up for longer than its peers will wait, as with a cold kernel cache.
seed: 1
topology: {nodes: 2, ranks_per_node: 2}
backend: gloo
model: {preset: deepseek-v3, hidden: 512, layers: 2}
backend_options: {timeout: 5s}
workload: {steps: 5, tokens_per_rank: 64}
faults:
  - {kind: delay, rank: 2, phase: warmup, duration: 60s}
expect: {failure: collective_timeout, phase: warmup, culprit: {rank: 2}}

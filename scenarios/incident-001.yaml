# This is one hypothesis for the report, which shows only that rank 4 waited on ranks 12 and 7.
# Rank 7 may as well have stalled by itself. incident-001-hunt looks for the real thing.
name: incident-001
description: >-
  Injected, and one hypothesis for the report. Messages from 12 to 4 and from 15 to 7 vanish after
  the count exchange, so 4 waits on 12 and on 7, and 7 on 15.
reproduction: injected
seed: 1
topology: {nodes: 2, ranks_per_node: 8}
backend: gloo
route: rail
model: {preset: deepseek-v3, hidden: 256, layers: 1}
workload: {steps: 6, tokens_per_rank: 32, routing: group_limited}
backend_options: {timeout: 8s}
faults:
  - {kind: drop, from_rank: 12, to_rank: 4, step: 3}
  - {kind: drop, from_rank: 15, to_rank: 7, step: 3}
expect: {failure: collective_timeout, step: 3, phase: dispatch, culprit: {link: [0, 1]}}

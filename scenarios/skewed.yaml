name: skewed
description: Uneven and idle CPU ranks under a hot spot that moves. It must be clean.
topology: {nodes: 2, ranks_per_node: 4}
model: {preset: deepseek-v3, hidden: 512, layers: 2}
workload:
  steps: 50
  tokens_per_rank: [128, 0, 1, 64, 0, 128, 7, 33]
  routing: {kind: moving_hotspot, every: 5, share: 0.9, group_limited: true}

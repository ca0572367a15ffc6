name: vllm-frozen-rank
description: >-
  Starts vLLM with the model in $MODEL, and stops one of its two ranks under load. /health goes on
  answering 200.
seed: 1
server:
  engine: vllm
  command: vllm serve "${MODEL:?name a model}" --data-parallel-size 2 --enable-expert-parallel
workload:
  duration: 10s
  requests: {rate: 2, prompt: {kind: uniform, max: 128}, output: 16}
deadlines: {step: 5s}
faults:
  - {kind: freeze, rank: 1, at: 3s}
expect: {failure: stall, culprit: {rank: 1}}

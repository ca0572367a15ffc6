name: vllm-soak
description: >-
  A healthy vLLM with the model in $MODEL, under bursts, quiet spells, cancelled streams and long
  prompts beside an idle rank.
seed: 1
server:
  engine: vllm
  command: vllm serve "${MODEL:?name a model}" --data-parallel-size 2 --enable-expert-parallel
workload:
  duration: 15s
  requests: {rate: 2, prompt: {kind: lognormal, median: 64, max: 2048}, output: {kind: uniform, max: 48}}
soak:
  duration: 20m
  vary:
    workload.requests.rate: [0.5, 2, 4]
    workload.requests.cancel: [null, 0.3]
  cases:
    steady: {}
    bursts:
      set: {workload.requests.burst: {size: 16, every: 5}}
    quiet spells:
      set: {workload.requests.quiet: {every: 7s, duration: 5s}}
    one busy rank:
      vary: {workload.requests.dp_ranks: [[0], [1]]}
  faults:
    none: 3
    long_context: {rank: {min: 0, max: 1}, tokens: {min: 2048, max: 8000}}

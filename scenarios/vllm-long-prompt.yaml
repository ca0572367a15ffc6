name: vllm-long-prompt
description: >-
  Incident 004's load on a real vLLM with the model in $MODEL: one rank prefills 130,000 tokens
  while the other is idle.
seed: 1
server:
  engine: vllm
  command: >-
    vllm serve "${MODEL:?name a model}" --data-parallel-size 2 --enable-expert-parallel
    --max-model-len 131072 --max-num-seqs 512
  # Its markers show that a prefill is moving before there is any token.
  plugin: true
workload:
  duration: 1s
  requests: {rate: 0}
deadlines: {step: 60s, warmup: 1h}
faults:
  - {kind: long_context, rank: 0, at: 0s, tokens: 130000}

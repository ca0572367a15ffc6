name: vllm-cut-link
description: >-
  Starts vLLM with the model in $MODEL on two nodes of `epstress lab`, and cuts the link between
  them under load.
seed: 1
server:
  engine: vllm
  command:
    - >-
      VLLM_HOST_IP=$EPSTRESS_ADDRESS vllm serve "${MODEL:?name a model}" --enable-expert-parallel
      --data-parallel-size 2 --data-parallel-size-local 1
      --data-parallel-address $EPSTRESS_HEAD_ADDRESS --data-parallel-rpc-port 13345 --host 0.0.0.0
    - >-
      VLLM_HOST_IP=$EPSTRESS_ADDRESS vllm serve "${MODEL:?name a model}" --enable-expert-parallel
      --data-parallel-size 2 --data-parallel-size-local 1
      --data-parallel-address $EPSTRESS_HEAD_ADDRESS --data-parallel-rpc-port 13345
      --headless --data-parallel-start-rank 1
workload:
  duration: 10s
  requests: {rate: 2, prompt: {kind: uniform, max: 128}, output: 16}
deadlines: {step: 5s}
faults:
  - {kind: partition, link: [0, 1], at: 3s}
expect: {failure: stall, culprit: {link: [0, 1]}}

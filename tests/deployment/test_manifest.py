"""Kubernetes manifests and Compose files."""

import pytest

from stress.errors import BadInput
from tests.deployment.initialising import SGLANG, VLLM, init

GROUP = f"""\
apiVersion: v1
kind: ConfigMap
metadata: {{name: net}}
data: {{NCCL_IB_TC: "106", LOCAL: "4"}}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
spec:
  replicas: 5
  leaderWorkerTemplate:
    size: 3
    leaderTemplate: &pod
      spec:
        initContainers:
          - {{name: warm, args: [vllm, serve, other, -dp, "2"]}}
        containers:
          - name: proxy
            args: [--data-parallel-size=8]
          - name: engine
            envFrom: [{{configMapRef: {{name: net}}}}, {{secretRef: {{name: keys}}}}]
            command: [/bin/bash, -ce]
            args:
              - |
                find /dev/shm -type f -delete
                exec {VLLM} \\
                  --data-parallel-size $((LWS_GROUP_SIZE * LOCAL)) -dpl $(LOCAL) \\
                  --data-parallel-start-rank $(( ${{LWS_WORKER_INDEX:-0}} * LOCAL ))
    workerTemplate: *pod
"""
ROLES = f"""\
kind: Deployments
spec:
  envs: [{{name: NCCL_IB_TC, value: "106"}}]
  services:
    prefill:
      extraPodSpec: {{mainContainer: {{args: ["{SGLANG} --tp 8 --disaggregation-mode prefill"]}}}}
    decode:
      multinode: {{nodeCount: 3}}
      resources: {{limits: {{gpu: "4"}}}}
      extraPodSpec:
        mainContainer:
          command: [python3, -m, dynamo.sglang]
          args: [--model-path, /m/Kimi-K2, --tp=12, --disaggregation-mode, decode]
"""
COMPOSE = """\
services:
  engine:
    image: vllm/vllm-openai:latest
    environment: [NCCL_IB_TC=106, HF_TOKEN]
    command: >
      --model deepseek-ai/DeepSeek-V3 --enable-expert-parallel
      --data-parallel-size ${DP:-12} --data-parallel-size-local 4
"""
POD = """\
{"kind": "Pod", "spec": {"containers": [{"image": "registry/ours",
  "env": [{"name": "NCCL_IB_TC", "value": "106"},
          {"name": "DP", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['dp']"}}}],
  "resources": {"limits": {"nvidia.com/gpu": 4}},
  "args": ["deepseek-ai/DeepSeek-V3", "--enable-expert-parallel", "-dp", "$(DP)"]}]}}
"""


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (GROUP, ()),
        (f"kubectl apply -f - <<'EOF'\n{GROUP}EOF", ()),
        (ROLES, ("--pick", "2")),
        (COMPOSE, ()),
        (POD, ("--env", "DP=12")),
    ],
    ids=["LeaderWorkerSet", "in a script", "roles", "Compose", "JSON"],
)
def test_a_manifest(tmp_path, text, options):
    written = init(tmp_path, text, *options)
    assert (written.shape, written["env"]) == ((3, 4), {"NCCL_IB_TC": "106"})


def test_a_line_inside_a_block_is_that_of_the_file(tmp_path):
    init(tmp_path, GROUP)
    assert "ranks_per_node: 4  # from -dpl at launch.sh:26\n" in (tmp_path / "out.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROLES, "1: launch.sh:6, sglang, prefill, 8 ranks, deepep\n  2: launch.sh:12, sglang, dec"),
        (POD, r"launch.sh:5: -dp depends on \$DP.*--env DP=VALUE"),
        ("kind: Pod\n{{- if .Values.x }}\na: b", "not valid YAML.*render it first"),
    ],
    ids=["roles", "valueFrom", "template"],
)
def test_a_manifest_that_needs_more(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        init(tmp_path, text)

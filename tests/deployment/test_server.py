"""`init --server` writes each node's command."""

import json
import subprocess

import pytest

from stress.campaign.soak.loading import load_campaign
from stress.errors import BadInput
from tests.deployment.initialising import init, init_file
from tests.deployment.test_cases import CASES, EXPECTED


def as_run(written, node):
    """The words that bash makes of a node's command."""
    command = f"printf '%s\\0' {written['server.command'][node]}"
    variables = {"EPSTRESS_ADDRESS": f"own{node}", "EPSTRESS_HEAD_ADDRESS": "head"}
    ran = subprocess.run(
        ["/bin/bash", "-c", command], env=variables, capture_output=True, text=True
    )
    return ran.stdout.split("\0")[:-1]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_deployment_has_a_command_for_each_node(tmp_path, name):
    due, campaign = EXPECTED[name], str(tmp_path / "c.yaml")
    written = init_file(tmp_path, CASES / name, "--server", "--campaign", campaign)
    assert written.shape == (len(set(written["server.command"])), due["ranks_per_node"])
    assert set(due["env"]) <= set(written["env"])
    assert not set(due.get("env_never", ())) & set(written["env"])
    assert load_campaign(campaign).examples[0].scenario.server.command == written["server.command"]


@pytest.mark.parametrize(
    ("launch", "first", "last"),
    [
        (
            "/v/bin/vllm serve m -dp 4 -dpl 2 -dpa 10.0.0.1 -dpr $START --data-parallel-hybrid-lb "
            "--api-server-count 2 --port $PORT --host 0.0.0.0 $MORE",
            "/v/bin/vllm serve m -dp 4 --api-server-count 2 --data-parallel-size-local 2 "
            "--data-parallel-address head --host 0.0.0.0",
            "/v/bin/vllm serve m -dp 4 --data-parallel-size-local 2 "
            "--data-parallel-address head --data-parallel-start-rank 2 --headless",
        ),
        (
            "vllm serve m -tp 8 -pp 2 --distributed-executor-backend ray",
            "vllm serve m -tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr head",
            "vllm serve m -tp 8 -pp 2 --nnodes 2 --node-rank 1 --master-addr head --headless",
        ),
        (
            "srun python -m sglang.launch_server --model m --tp 16 --nnodes 2 --node-rank $R "
            "--disaggregation-mode decode --host $(hostname -i) --speculative-token-map f",
            "python -m sglang.launch_server --model m --tp 16 --speculative-token-map f "
            "--nnodes 2 --node-rank 0 --dist-init-addr head:20000 --host own0",
            "python -m sglang.launch_server --model m --tp 16 --speculative-token-map f "
            "--nnodes 2 --node-rank 1 --dist-init-addr head:20000 --host own1",
        ),
    ],
    ids=["data parallel", "one replica", "sglang"],
)
def test_placement_is_written_anew(tmp_path, launch, first, last):
    written = init(tmp_path, launch, "--server")
    assert (as_run(written, 0), as_run(written, 1)) == (first.split(), last.split())


def test_a_value_stays_one_word_and_a_secret_stays_out(tmp_path):
    value = '{"a": "$(echo no); `b`\n"}'
    script = f"export VLLM_API_KEY=hunter2 VLLM_X=1; vllm serve m --x '{value}' --api-key hunter2"
    written = init(tmp_path, script, "--server")
    assert (as_run(written, 0), written["env"]) == (
        ["vllm", "serve", "m", "--x", value],
        {"VLLM_X": "1"},
    )
    assert "hunter2" not in json.dumps(written)


@pytest.mark.parametrize("launch", ["vllm serve $M -dp 2", "vllm serve m --seed $M $MORE"])
def test_every_flag_matters_to_the_engine_itself(tmp_path, launch):
    with pytest.raises(BadInput, match="--env M=VALUE"):
        init(tmp_path, launch, "--server")

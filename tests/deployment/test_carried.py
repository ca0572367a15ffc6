"""What a launch says in a roundabout way is carried as the engine would get it."""

import json

import pytest

from stress.errors import BadInput
from tests.deployment.initialising import SGLANG, VLLM, init

SITE = "# The site's own.\nNCCL_IB_HCA='mlx5_2'\nDP=16\nHF_TOKEN=hunter2\n"
COMPOSE = """\
services:
  engine:
    image: vllm/vllm-openai
    env_file: [site.env]
    environment:
      - NCCL_DEBUG=${LEVEL:-WARN}
      - NCCL_IB_TC=$TC
      - NCCL_ALGO=${API_KEY}
    command: [deepseek-ai/DeepSeek-V3, -ep, -dp, "${DP:-4}"]
"""
OSS = {"hidden_size": 2880, "num_hidden_layers": 4, "num_local_experts": 128, "moe_k": 4}
FP8 = {"config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float"}}}}


def test_a_file_of_variables_is_exported_through_filters(tmp_path):
    script = f"export $(grep -v '^#' site.env | xargs)\n{VLLM} -dp ${{DP:-8}}"
    written = init(tmp_path, script, site_env=SITE)
    assert (written.shape, written["env"]) == ((2, 8), {"NCCL_IB_HCA": "mlx5_2"})
    assert "hunter2" not in json.dumps(written)
    written = init(tmp_path, script.replace("xargs", "sort"))
    assert written.says("ignored", "launch.sh:1: init cannot tell which variables this exports")


def test_compose_fills_in_its_variables_from_outside_the_container(tmp_path):
    written = init(tmp_path, COMPOSE, site_env=SITE, _env="TC=106 # RoCE\nAPI_KEY=hunter2\n")
    assert written.shape == (1, 4)
    assert written["env"] == {"NCCL_IB_HCA": "mlx5_2", "NCCL_DEBUG": "WARN", "NCCL_IB_TC": "106"}
    assert written.says("assumed", "$LEVEL")


@pytest.mark.parametrize(
    "before",
    [
        "export NCCL_IB_TC=106 NCCL_ALGO=Ring; env -u NCCL_ALGO",
        "apptainer exec --env NCCL_IB_TC=106,OTHER=1 image.sif",
        "#SBATCH --export=ALL,NCCL_IB_TC=106\nsrun",
        "docker run -d --name a -e NCCL_IB_TC=106 image sleep 9\n"
        "docker run -d --name b -e NCCL_ALGO=Ring image sleep 9\ndocker exec a",
    ],
)
def test_a_variable_that_was_given_earlier_reaches_the_engine(tmp_path, before):
    assert init(tmp_path, f"{before} {VLLM} -dp 8")["env"] == {"NCCL_IB_TC": "106"}


def test_a_here_document_goes_through_a_pipe(tmp_path):
    script = f"cat <<EOF | sbatch\n#SBATCH --gres=gpu:4\nsrun {VLLM} -dp 16\nEOF"
    assert init(tmp_path, script).shape == (4, 4)


def test_an_edit_of_the_engines_file_is_listed(tmp_path):
    written = init(tmp_path, f"sed -i s/8/16/ c.yaml; {VLLM} --config c.yaml", c_yaml="dp: 8")
    assert written.says("ignored", "sed changes c.yaml, which init reads as it was before")


def test_tee_appends_what_is_piped_to_it(tmp_path):
    script = "echo 'dp: 8' | tee c.yaml; echo 'tp: 2' | tee -a c.yaml"
    assert init(tmp_path, f"{script}; {VLLM} --config c.yaml").shape == (2, 8)


@pytest.mark.parametrize(
    ("script", "shape"),
    [
        ("for i in {0..7}; do CUDA_VISIBLE_DEVICES=$i ENGINE -dpn $i -dpl 1 & done", (1, 8)),
        ("for i in 0,1,2,3 4,5,6,7; do CUDA_VISIBLE_DEVICES=$i ENGINE -dpl 4 & done", (1, 8)),
        ("ENGINE -dpn $RANK -dpl 1", (1, 8)),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 ENGINE --data-parallel-backend ray", (2, 4)),
    ],
)
def test_a_node_is_not_the_same_as_a_command(tmp_path, script, shape):
    assert init(tmp_path, script.replace("ENGINE", f"{VLLM} -dp 8")).shape == shape


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--speculative-num-steps 3 --speculative-eagle-topk 1",
        "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2",
    ],
)
def test_sglang_works_out_its_draft_tokens(tmp_path, flags):
    launch = f"{SGLANG} --tp 8 --max-running-requests 16 --speculative-algorithm EAGLE {flags}"
    written = init(tmp_path, launch)
    assert written["workload.scheduler.max_num_seqs"] == 64
    assert written.says("assumed", "max_num_seqs") == (not flags)


def test_flags_that_turn_something_off(tmp_path):
    assert init(tmp_path, f"{VLLM} -dp 8 -O0")["workload.cuda_graph"] is False
    assert init(tmp_path, f"{VLLM} -dp 8 -O3")["workload.cuda_graph"] is True
    written = init(tmp_path, f"{SGLANG} --tp 8 --chunked-prefill-size -1")
    assert written.says("assumed", "prefill_chunk = 16384: --chunked-prefill-size")


def test_a_launch_that_exchanges_nothing_is_called_that(tmp_path):
    with pytest.raises(BadInput, match=r"(?s)one rank.*--env MORE=VALUE"):
        init(tmp_path, f"{VLLM} $MORE")
    assert init(tmp_path, f"{VLLM} -tp 8").says("assumed", "a data-parallel size of 1")


@pytest.mark.parametrize(
    ("config", "flags", "due"),
    [
        (OSS, "", (3072, "bf16")),
        (OSS, "--all2all-backend deepep_high_throughput", (3072, "bf16")),
        (OSS, "--all2all-backend allgather_reducescatter", (2880, "bf16")),
        ({"thinker_config": {"text_config": OSS}, "quantization_config": FP8}, "", (3072, "fp8")),
    ],
)
def test_rows_are_as_vllm_sends_them(tmp_path, config, flags, due):
    options = "--model-config", str(tmp_path / "config.json")
    written = init(tmp_path, f"{VLLM} -dp 8 {flags}", *options, config_json=json.dumps(config))
    assert (written["model.hidden"], written["model.dtype"]) == due


def test_a_secret_with_a_plain_name_stays_out_of_a_server(tmp_path):
    script = (
        "export REDIS_PW=hunter2 MINE=hunter2 HF_HOME=/hf\n"
        "vllm serve m --api-key $MINE --otlp-traces-endpoint 'https://example.com/?key=hunter2'"
    )
    written = init(tmp_path, script, "--server")
    assert "hunter2" not in json.dumps(written)
    assert written["env"] == {"HF_HOME": "/hf"}
    assert written.says("ignored", "REDIS_PW")

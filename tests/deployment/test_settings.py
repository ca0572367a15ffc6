"""The settings that triage finds in logs."""

from pathlib import Path

from stress.deployment import scenario_values
from stress.triage.diagnose.diagnosis import examine

CASES = Path(__file__).parent / "cases"
SERVER_ARGS = CASES / "sglang-1.0-server-args.log"


def job_of(*files):
    return examine(*map(str, files)).evidence.job


def test_sglang_prints_its_settings_as_a_dict():
    job = job_of(SERVER_ARGS)
    assert (job.ranks, job.ranks_per_node, job.attention_dp) == (32, 8, 32)
    assert (job.text("exchange"), job.text("deepep_mode")) == ("deepep", "low_latency")
    assert scenario_values.model(job)["preset"].value == "kimi-k2"


def test_a_config_among_the_logs_outranks_the_name_of_the_model():
    model = scenario_values.model(job_of(SERVER_ARGS, CASES / "sglang-glm-mixed/config.json"))
    assert (model["hidden"].value, model["num_experts"].value) == (5120, 160)
    assert "preset" not in model


def test_a_pasted_script_is_worked_out_as_init_does(tmp_path):
    (tmp_path / "report.md").write_text(
        "It hangs, and I can't see why:\n```bash\n"
        ': "${NODES:=4}"\nWORLD=$((NODES * 8))\nARGS=(\n  --tp-size $WORLD\n  --nnodes $NODES\n)\n'
        'python -m sglang.launch_server "${ARGS[@]}" \\\n  --dp-size $(nproc) --pp-size 1\n```\n'
    )
    job = job_of(tmp_path / "report.md")
    assert (job.ranks, job.ranks_per_node, job.number("dp"), job.number("pp")) == (32, 8, None, 1)
    assert job_of(CASES / "vllm-deepseek-decode/launch.sh").ranks == 32

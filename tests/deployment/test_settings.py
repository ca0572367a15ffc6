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

"""Whole deployments come out as `cases/expected.json` has them, which is model-labelled."""

import json
import re
from pathlib import Path

import pytest

from stress.campaign.soak.loading import load_campaign
from stress.limits import predict
from stress.scenario.loading import load_scenario
from tests.deployment.initialising import init_file

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_deployment(tmp_path, name):
    due, campaign = EXPECTED[name], tmp_path / "campaign.yaml"
    options = "--model-config", str(CASES / due["config"]), "--campaign", str(campaign)
    written = init_file(tmp_path, CASES / name, *options)
    assert (*written.shape, written["backend"]) == (
        due["nodes"],
        due["ranks_per_node"],
        due["backend"],
    )
    for key in ("hidden", "num_experts", "num_topk"):
        assert written[f"model.{key}"] == due[key]
    if "max_tokens_per_rank" in due:
        assert written["workload.max_tokens_per_rank"] == due["max_tokens_per_rank"]
    assert sorted(written["env"]) == due["env"]

    text = (tmp_path / "out.yaml").read_text()
    assert not any(one in text + campaign.read_text() for one in due.get("env_never", ()))
    values = re.findall(r"(?m)^ *(?!name:)\w+: (?! *#).*", text)
    assert len(values) > 20
    assert [line for line in values if "  # " not in line] == []
    assert predict(load_scenario(tmp_path / "out.yaml", ["workload.steps=60"])) == []
    loaded = load_campaign(str(campaign), ["workload.steps=20"])
    trial = loaded.examples[0].scenario
    assert (trial.backend, trial.env, loaded.warnings) == (due["backend"], written["env"], [])


def test_a_comment_gives_the_flag_and_its_line(tmp_path):
    init_file(tmp_path, CASES / "vllm-deepseek-decode/launch.sh")
    text = (tmp_path / "out.yaml").read_text()
    assert "backend: deepep-ll  # from --all2all-backend at launch.sh:33\n" in text
    assert "NCCL_SOCKET_IFNAME: bond0  # from launch.sh:13\n" in text

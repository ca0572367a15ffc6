"""`model` takes a Hugging Face `config.json`."""

import json
from pathlib import Path

import pytest

from stress.errors import BadInput
from stress.scenario.loading import dump_scenario, parse_scenario
from stress.scenario.model_config import model_config

FILES = Path(__file__).parent / "files"
BASE = {"hidden_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 16}
TOP_4 = {**BASE, "num_experts_per_tok": 4}


def load(text, *overrides):
    return parse_scenario(text, str(FILES / "s.yaml"), overrides)


@pytest.mark.parametrize("text", ["model: config.json", "model: {preset: ./}"])
def test_a_config_gives_every_shape_and_replays_without_its_file(text):
    made = load(text)
    model = made.model
    assert (model.hidden, model.num_experts, model.num_topk, model.layers) == (5120, 160, 8, 89)
    assert (model.groups, model.intermediate, model.shared_experts) == (1, 1536, 1)
    assert (model.attention, model.heads, model.kv_heads) == ("gqa", 96, 8)
    assert parse_scenario(dump_scenario(made), "elsewhere.yaml").model == model


def test_a_key_that_is_given_outranks_the_config():
    model = load("model: config.json", "model.layers=2").model
    assert (model.layers, model.hidden) == (2, 5120)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {**TOP_4, "n_routed_experts": 64, "first_k_dense_replace": 3, "moe_layer_freq": 2},
            {"layers": 4, "shared_experts": 0, "kv_heads": 16, "head_dim": 128},
        ),
        (
            {**TOP_4, "num_experts": 64, "decoder_sparse_step": 2, "mlp_only_layers": [0, 1]},
            {"layers": 5, "groups": 1},
        ),
        (
            {
                "hidden_size": 1,
                "text_config": {**TOP_4, "num_local_experts": 16, "interleave_moe_layer_step": 3},
            },
            {"layers": 4, "hidden": 2048, "num_experts": 16},
        ),
        (
            {**TOP_4, "n_routed_experts": 64, "kv_lora_rank": 512, "q_lora_rank": None},
            {"attention": "mla", "q_rank": 2048},
        ),
        (
            {**BASE, "num_experts": 896, "num_experts_per_token": 16, "num_expert_group": 2}
            | {"routed_expert_hidden_size": 1024, "moe_layer_freq": [0, 1, 1]},
            {"hidden": 1024, "num_topk": 16, "groups": 2, "layers": 2},
        ),
    ],
)
def test_each_family_is_read_by_its_own_fields(config, expected):
    values = model_config(config).values
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(BASE), "expected an MoE model's, but it has none of n_routed_experts"),
        (json.dumps({**TOP_4, "num_experts": "many"}), "num_experts: expected a whole number"),
        (json.dumps({**TOP_4, "num_experts": 8, "first_k_dense_replace": 12}), "no layer has"),
        ("version https://git-lfs", "is not JSON"),
        ("[]", "one JSON object"),
    ],
)
def test_a_config_that_is_refused(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(BadInput, match=f"s.yaml:1: model: .*c.json: .*{message}"):
        load(f"model: {tmp_path}/c.json")

import pytest
import yaml
from jsonschema import Draft202012Validator

from stress.errors import BadInput
from stress.scenario.campaign import Campaign
from stress.scenario.campaign_loading import builtin_campaigns
from stress.scenario.json_schema import json_schema
from stress.scenario.loading import builtin_scenarios, dump_scenario, load_scenario, parse_scenario
from stress.scenario.schema import Scenario
from tests.running import ROOT


@pytest.fixture(scope="module")
def editor():
    return Draft202012Validator(json_schema(Scenario))


def test_it_is_a_valid_schema(editor):
    Draft202012Validator.check_schema(editor.schema)


def test_it_accepts_every_built_in_as_written_and_as_a_run_stores_it(editor):
    for path in [*builtin_scenarios().values(), ROOT / "examples/gather-backend.yaml"]:
        editor.validate(yaml.safe_load(path.read_text()))
        editor.validate(yaml.safe_load(dump_scenario(load_scenario(path))))


@pytest.mark.parametrize(
    "text",
    [
        "{model: Kimi-K2, backend: DeepEP-LL, name: 2024, faults: null}",
        "workload: {steps: 1e5, tokens_per_rank: [1k, 0], routing: ZIPF}",
        "workload: {duration: 2 min, routing: {kind: Hot_Rank, share: 80%}}",
        "workload: {requests: {prompt: 130k, output: ladder}, scheduler: sglang}",
        "env: {NCCL_IB_TIMEOUT: 22, X: true, Y: null}",
        "faults: [{kind: Delay, rank: 1, duration: 500ms, phase: COMBINE}]",
        "{topology: {nodes: 2}, faults: [{kind: throttle, node: 1, rate: 10MB/s}]}",
        "faults: [{kind: command, inject: [sleep, 1], heal: ['true']}]",
        "{backend: deepep, backend_options: {num_nvl_bytes: 1GiB, deepep_config: '{}'}}",
        "{backend: 'my.module:Mine', backend_options: {anything: 1}}",
        "expect: {failure: Stall, culprit: unknown}",
    ],
)
def test_it_accepts_what_the_loader_accepts(editor, text):
    parse_scenario(text, "s.yaml")
    editor.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "bakend: gloo",
        "backend: depep",
        "model: kimi",
        "model: {hidden: 16}",
        "workload: {steps: 0}",
        "workload: {steps: many}",
        "workload: {routing: {kind: zipf, alhpa: 2}}",
        "deadlines: {step: soon}",
        "faults: [{kind: frezee, rank: 0}]",
        "faults: [{kind: delay, rank: 0}]",
        "faults: [{kind: kill, rank: 0, duration: 1s}]",
        "{backend: deepep, backend_options: {num_sm: 2}}",
        "expect: {failure: stal}",
    ],
)
def test_it_refuses_what_the_loader_refuses(editor, text):
    with pytest.raises(BadInput):
        parse_scenario(text, "s.yaml")
    assert not editor.is_valid(yaml.safe_load(text))


def test_that_of_campaigns_accepts_every_built_in_and_refuses_slips():
    editor = Draft202012Validator(json_schema(Campaign))
    assert builtin_campaigns()
    for path in builtin_campaigns().values():
        editor.validate(yaml.safe_load(path.read_text()))
    editor.validate({"soak": {"vary": {"deadlines.step": {"min": "1s", "max": "2 min"}}}})
    for soak in ({"vray": {}}, {"vary": {"seed": 1}}, {"faults": {"kill": "often"}}):
        assert not editor.is_valid({"soak": soak})

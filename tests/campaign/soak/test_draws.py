"""What a campaign's file may say, and the trials that are drawn from it."""

import itertools
import re
from random import Random

import pytest

from stress.campaign.soak.axes import batch_sizes, boundaries
from stress.campaign.soak.coverage import Tried
from stress.campaign.soak.faults import is_lethal
from stress.campaign.soak.loading import load_campaign, load_text
from stress.errors import BadInput
from stress.limits import predict
from stress.scenario.campaign import Axis
from stress.scenario.campaign_loading import builtin_campaigns
from stress.scenario.loading import dump_scenario, parse_scenario
from tests.campaign.soak.soaking import campaign, draws


@pytest.mark.parametrize("name", builtin_campaigns())
def test_a_built_in_tries_every_value_soon_within_the_limits_and_replays(name):
    loaded = load_campaign(name)
    trials = draws(loaded.space, 36)
    for trial in trials:
        assert [v for v in predict(trial.scenario) if not v.field.startswith("faults")] == []
    for trial in trials[:6]:
        text = dump_scenario(trial.scenario)
        assert dump_scenario(parse_scenario(text, "trial.yaml")) == text
    tried = {value for trial in trials for value in trial.cell.items()}
    assert tried == {(one.name, name) for one in loaded.space.dimensions for name in one.choices}
    followers = [after for one, after in itertools.pairwise(trials) if one.lethal]
    assert bool(followers) == any(is_lethal(*draw) for draw in loaded.space.soak.faults.items())
    assert all(not one.lethal and any(one.scenario.tokens) for one in followers)
    assert not predict(loaded.space.reference.scenario)
    assert draws(load_text(loaded.text, "stored.yaml").space, 6) == trials[:6]


@pytest.mark.parametrize("name", ["smoke", "pre-release"])
def test_a_built_in_never_rebalances_an_empty_batch(name):
    scenarios = [trial.scenario for trial in draws(load_campaign(name).space, 100)]
    pairs = {(bool(one.workload.rebalance), any(one.tokens)) for one in scenarios}
    assert pairs == {(False, False), (False, True), (True, True)}


def test_a_rebalance_on_one_rank_is_refused_since_no_trial_could_pass():
    with pytest.raises(BadInput, match="one rank has no other to move an expert to"):
        campaign(
            base={"topology": {"nodes": 1, "ranks_per_node": 1}},
            vary={"workload.rebalance": [None, {"every": 2}]},
        )


def test_a_batch_that_cannot_be_drawn_is_not_put_down_to_a_case_without_batches():
    cases = {f"serving {n}": {"set": {"workload.requests": {"rate": 2}}} for n in range(3)}
    with pytest.raises(BadInput, match=r"no trial with empty is valid: .*no rank has a row"):
        campaign(
            base={"workload": {"tokens_per_rank": None, "max_tokens_per_rank": 16}},
            cases={"fixed": {}, **cases},
            batches={"empty": 1, "full": 1},
            faults={"corrupt": 1},
        )


def test_the_seed_decides_the_trials():
    one, same, other = (campaign(f"seed={n}", batches={"ragged": 1}).space for n in (1, 1, 2))
    assert draws(one, 5) == draws(same, 5) != draws(other, 5)


def test_draws_reach_more_pairs_than_chance_does():
    space = campaign(vary={f"env.KNOB_{n}": [1, 2, 3, 4] for n in range(5)}).space
    leaning, chance = Tried(), Tried()
    for index, trial in enumerate(draws(space, 30)):
        leaning.add(trial.cell)
        chance.add(space.draw(index, Tried(), False).cell)
    assert len(leaning.pairs) > len(chance.pairs) + 8


def test_weights_hold_once_everything_has_been_tried():
    space = campaign(vary={"model.layers": {"values": [1, 2, 3], "weights": [9, 1, 0]}}).space
    layers = [trial.scenario.model.layers for trial in draws(space, 100)]
    assert set(layers[:2]) == set(layers) == {1, 2}
    assert layers.count(1) > 80


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ({"min": 0, "max": 10}, [{0}, {10}, {1, 2, 4, 8}, {3, 5, 7, 9}, {6}]),
        ({"min": 3, "max": 30, "multiple_of": 4}, [{4}, {28}, {8, 16}, {12, 20}, {24}]),
        ({"min": "1k", "max": 1000}, [{1000}]),
    ],
)
def test_a_range_is_its_ends_its_powers_of_two_their_neighbours_and_the_rest(axis, expected):
    random, choices = Random(0), boundaries(Axis.model_validate(axis))
    assert [{one.make(random) for _ in range(60)} for one in choices.values()] == expected


def test_only_the_patterns_that_say_so_are_empty_or_full():
    expected = {"full": (0, 4), "one_full": (0, 1), "one_empty": (1, 0), "lone": (3, 0)}
    expected |= {"empty": (4, 0), "single": (0, 0), "below_full": (0, 0), "power_of_two": (0, 0)}
    for (pattern, counts), seed in itertools.product(expected.items(), range(20)):
        sizes = batch_sizes(pattern, 4, 16, Random(seed))
        assert (sizes.count(0), sizes.count(16)) == counts, pattern


@pytest.mark.parametrize(
    ("fault", "failure", "deadline_s"),
    [
        ({"kind": "kill"}, "process_died", 20),
        ({"kind": "freeze"}, "stall", 2),
        ({"kind": "freeze", "duration": {"min": "10ms", "max": "1s"}}, None, 20),
        ({"kind": "corrupt"}, "wrong_result", 20),
        ({"kind": "delay", "duration": "1min", "expect": {"failure": "stall"}}, "stall", 2),
    ],
)
def test_what_a_trial_expects_follows_from_its_fault(fault, failure, deadline_s):
    space = campaign(faults={"f": fault}, stall_deadline="2s", batches={"lone": 1}).space
    for index in range(10):
        scenario = space.draw(index, Tried(), False).scenario
        (drawn,), expect = scenario.faults, scenario.expect
        assert (expect.failure, scenario.deadlines.step) == (failure, deadline_s)
        assert drawn.step < scenario.workload.steps
        assert expect.culprit is None or expect.culprit.rank == drawn.rank
        assert drawn.kind != "corrupt" or scenario.tokens[drawn.rank]


def test_set_pins_a_key_and_skips_what_it_rules_out():
    overrides = ["backend=my.library:Exchange", "model.dtype=fp8", "workload.tokens_per_rank=128"]
    overrides += ["soak.vary.model.hidden=[384]", "soak.faults.kill.rank=3"]
    loaded = load_campaign("smoke", overrides)
    scenarios = [trial.scenario for trial in draws(loaded.space, 20)]
    assert {(s.route, s.model.dtype, s.model.hidden) for s in scenarios} == {("direct", "fp8", 384)}
    assert {f.rank for s in scenarios for f in s.faults if f.kind == "kill"} == {3}
    assert [warning.partition(" is")[0] for warning in loaded.warnings] == [
        "route = rail",
        "route = allgather",
    ]
    assert load_text(loaded.text, "stored.yaml").text == loaded.text


def test_secrets_are_not_stored():
    loaded = campaign("env.HF_TOKEN=hunter2", "env.NCCL_DEBUG=WARN")
    assert "hunter2" not in loaded.text
    assert "WARN" in loaded.text
    assert draws(loaded.space, 1)[0].scenario.env["HF_TOKEN"] == "hunter2"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("varry: {}", "soak.varry: unknown key. Did you mean 'vary'?"),
        ("vary: {model.dtpye: [fp8]}", "Did you mean 'dtype'?"),
        ("vary: {model.dtype: [bf16, fp9]}", "no trial with fp9 is valid"),
        ("vary: {model.dtype: fp8}", "expected a list of values, or a range"),
        ("vary: {model.dtype: [fp8, fp8]}", "is there twice"),
        ("vary: {model.layers: {min: 3, max: 1}}", "must not be below min"),
        ("vary: {workload.duration: {min: 1m, max: 5m}}", "minutes or millions"),
        ("vary: {seed: [1, 2]}", "the soak's own"),
        ("vary: {env.API_KEY: [a, b]}", "looks like a secret"),
        ("cases: {a: {set: {workload.stpes: 3}}}", "Did you mean 'steps'?"),
        ("batches: {ful: 1}", "soak.batches.ful: 'ful' is not valid. Did you mean 'full'?"),
        ("faults: {kil: 1}", "Did you mean 'kill'?"),
        ("faults: {kill: {rnak: 1}}", "Did you mean 'rank'?"),
        ("faults: {kill: 0}", "every weight is 0"),
        ("faults: {none: 1, trap: 1}", "needs a GPU back end"),
        ("faults: {delay: 1}", "give it a duration"),
        ("faults: {hang: {duration: 20s}}", "a third of deadlines.step"),
        ("faults: {none: 1, kill: {rank: 99}}", "faults[0].rank: there is no rank 99"),
        ("faults: {kill: {step: 100}}", "no such step"),
    ],
)
def test_a_bad_campaign_is_refused_at_its_line(line, said):
    with pytest.raises(BadInput, match=rf"^bad\.yaml:[23]: .*{re.escape(said)}"):
        load_text(f"seed: 1\nsoak:\n  {line}\n", "bad.yaml", ["description=set"])


def test_a_scenario_is_a_campaign_unless_it_has_faults():
    assert len({trial.scenario.seed for trial in draws(load_campaign("skewed").space, 3)}) == 3
    with pytest.raises(BadInput, match=r"put them under soak\.faults"):
        load_campaign("frozen-rank")


def test_a_weight_may_be_quoted():
    assert campaign(faults={"kill": "2"}).space.soak.faults["kill"].weight == 2


def test_a_capacity_with_no_batch_size_is_filled():
    text = "{workload: {max_tokens_per_rank: 4}, soak: {vary: {workload.max_tokens_per_rank: [8]}}}"
    space = load_text(text, "a.yaml").space
    assert (max(space.reference.scenario.tokens), max(draws(space, 1)[0].scenario.tokens)) == (4, 8)


def test_drawn_variables_stay_as_typed_also_when_stored():
    text = load_text("soak: {vary: {env.X: [on, 010, 1.10]}}", "a.yaml").text
    seen = {trial.scenario.env["X"] for trial in draws(load_text(text, "a.yaml").space, 3)}
    assert seen == {"on", "010", "1.10"}


@pytest.mark.parametrize(
    ("section", "overrides", "said"),
    [
        ("faults: {freeze: {duration: {min: 1ms, max: 1h}}}", [], "a third of deadlines.step"),
        ("faults: {delay: {duration: {min: 1ms}}}", [], "soak.faults.delay.duration: give"),
        ("faults: {kill: 1, none: 1}, skip: {fault: [kil]}", [], "Did you mean 'kill'"),
        ("vary: {workload.routing: [zipf]}", ["workload.routing.alpha=2"], "routing whole"),
    ],
)
def test_what_would_quietly_narrow_a_campaign_is_refused(section, overrides, said):
    with pytest.raises(BadInput, match=said):
        load_text(f"soak: {{{section}}}", "a.yaml", overrides)


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ("faults: {kill: 1, none: 1}, skip: {falt: [kill]}", ["Did you mean 'fault'?"]),
        ("drift: {latency: 50}", ["is 5,000%. Did you mean 50%?"]),
        ("drift: {host_memory: 256}", ["is 256 bytes. Did you mean 256 MiB?"]),
        ("drift: {host_memory: 1MiB, gpu_memory: 0, latency: 200%}", []),
    ],
)
def test_a_setting_that_is_valid_and_hardly_meant_gets_a_warning(section, said):
    warnings = load_text(f"soak: {{{section}}}", "a.yaml").warnings
    assert len(warnings) == len(said) and all(map(str.endswith, warnings, said))

"""`run --repeat`, `sweep` and `shrink` around made-up runs: their counts, verdicts and folders."""

import io
import json
import random
from pathlib import Path

import pytest
from rich.console import Console

from stress.analysis.signature import Signature
from stress.campaign import series
from stress.campaign.repeat import repeat
from stress.campaign.shrink.campaign import Budget, Failed, shrink
from stress.campaign.sweep.arms import arms_of
from stress.campaign.sweep.campaign import sweep
from stress.errors import BadInput
from stress.launch.cluster import Cluster
from stress.report.terminal.printing import print_result
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options
from stress.scenario.loading import load_scenario
from tests.campaign.made_up import STALE, STALL, verdict, write_campaign, write_run
from tests.running import scenario, scenario_file

STOPPED = {"verdict": "inconclusive", "outcome": "interrupted"}


class Stage:
    """Plays a campaign. `script` gives the fields of each run's verdict."""

    def __init__(self, out, monkeypatch):
        self.out, self.ran, self.interrupt = out, [], Interrupt()
        monkeypatch.setattr(series, "run_scenario", self._run)

    def _run(self, of, *_):
        # Were the driver killed now, this is what the folder would say.
        assert self.stored()["verdict"] != "pass" and not self.stored()["finished"]
        self.ran.append(of)
        return verdict(of, **self.script(of))

    def stored(self):
        return json.loads((self.out / "it" / "verdict.json").read_text())

    def play(self, script, campaign, *arguments, address="local", **more):
        self.script, screen = script, io.StringIO()
        options = Options(out=str(self.out), run_id="it")
        session = series.Session(options, Cluster(address), self.interrupt)
        result = campaign(*arguments, session, **more)
        assert result.as_json() == self.stored()
        print_result(result, Console(file=screen))
        assert result.reason in screen.getvalue()
        return self.stored()


@pytest.fixture
def stage(tmp_path, monkeypatch):
    return Stage(tmp_path, monkeypatch)


def in_turn(*fields):
    turns = iter(fields)
    return lambda of: next(turns)


def test_repeat_counts_only_the_failure_that_is_chased_and_only_runs_that_ended(stage):
    script = in_turn({"failure": STALL}, {}, {"failure": STALE}, STOPPED, {})
    result = stage.play(script, repeat, scenario(), 5, wanted=Signature("stall", "dispatch"))
    assert result["verdict"] == "fail"
    assert result["reason"].startswith("reproduced 1 of 4 (95% interval 0.6% to 81%); 1 run had")
    assert (result["dispatches"], len(result["findings"])) == (7 + 12 + 7 + 12, 2)


@pytest.mark.parametrize(
    ("second", "verdict", "trials"),
    [
        ({}, "pass", 3),
        (STOPPED, "inconclusive", 3),
        ({**STOPPED, "outcome": "not_started"}, "inconclusive", 2),
    ],
)
def test_repeat_passes_only_if_every_run_does(stage, second, verdict, trials):
    result = stage.play(in_turn({}, second, {}), repeat, scenario(), 3)
    assert (result["verdict"], result["trials"]) == (verdict, trials)


def test_repeat_keeps_injected_failures_out_of_the_rate_of_real_ones(stage):
    script = in_turn({"failure": STALL, "injected": True}, {"failure": STALL}, {})
    result = stage.play(script, repeat, scenario(), 3)
    assert (result["reproduced"], result["injected"]) == (1, False)
    assert result["reason"].startswith("reproduced 1 of 3")
    assert result["reason"].endswith("injected in 1 more run")


def test_a_signal_keeps_the_runs_so_far(stage):
    def script(of):
        stage.interrupt.reason = "interrupted by SIGINT" if len(stage.ran) == 3 else None
        return STOPPED if stage.interrupt.reason else {}

    result = stage.play(script, repeat, scenario(), 10)
    assert (result["verdict"], result["counted"], result["finished"]) == ("inconclusive", 2, False)
    assert "SIGINT" in result["reason"]


def arms(stage, *varied):
    return arms_of(str(scenario_file(stage.out)), [], varied)


def test_sweep_names_the_option_for_failures_and_the_one_for_speed(stage):
    noise = random.Random(0)

    def script(of):
        fails = of.env["B"] == "on" and noise.random() < 0.6
        us = (100 if of.env["C"] == "1" else 150) * noise.uniform(0.9, 1.1)
        return {"failure": STALL if fails else None, "us": us}

    varied = arms(stage, "env.A=1,2", "env.B=off,on", "env.C=1,2")
    result = stage.play(script, sweep, varied, 6, address="head:6379")
    assert (result["verdict"], result["causes"]) == ("fail", ["env.B"])
    assert "env.B=on fails more" in result["reason"] and "longer with env.C=2" in result["reason"]
    assert "env.A" not in result["reason"]
    rounds = [stage.ran[start : start + 8] for start in range(0, 48, 8)]
    assert [{of.seed for of in one} for one in rounds] == [{seed} for seed in range(6)]
    assert all(len({str(of.env) for of in one}) == 8 for one in rounds)
    assert len({str(one[0].env) for one in rounds}) > 1


def test_sweep_keeps_to_the_hosts_of_its_first_run(stage):
    placed = {"placement": [{"host": "a"}, {"host": "b"}]}
    stage.play(lambda of: placed, sweep, arms(stage, "env.A=1,2"), 2, address="head:6379")
    assert [of.topology.hosts for of in stage.ran] == [None, *[["a", "b"]] * 3]


@pytest.mark.parametrize(
    ("script", "rounds", "words"),
    [
        (lambda of: {}, 6, "cannot be told apart"),
        (lambda of: {"failure": STALL}, 6, "cannot be told apart"),
        (lambda of: {"failure": STALL if of.env["A"] == "1" else None}, 2, "cannot be told apart"),
        (lambda of: {"failure": {**STALL, "step": int(of.env["A"])}}, 6, "A=1 fails sooner"),
    ],
)
def test_when_arms_can_be_told_apart(stage, script, rounds, words):
    result = stage.play(script, sweep, arms(stage, "env.A=1,5"), rounds)
    assert words in result["reason"]
    assert result["distinguishable"] == ("cannot" not in words)


def test_sweep_sees_an_effect_that_only_a_combination_has(stage):
    def script(of):
        return {"failure": STALL if of.env["A"] == of.env["B"] else None}

    result = stage.play(script, sweep, arms(stage, "env.A=1,2", "env.B=1,2"), 6)
    assert (result["distinguishable"], result["causes"]) == (True, [])


def test_values_may_hold_commas_and_secrets_are_not_stored(stage):
    found = arms(stage, "workload.tokens_per_rank=[1,2,3,0], 8", "env.HCA='a,b',c")
    assert (found[0].scenario.tokens, found[0].scenario.env) == ([1, 2, 3, 0], {"HCA": "a,b"})
    stage.play(lambda of: {}, sweep, arms(stage, "env.API_TOKEN=hush1,hush2"), 1)
    assert not any("hush" in file.read_text() for file in (stage.out / "it").iterdir())


@pytest.mark.parametrize(
    ("varied", "words"),
    [
        (["seed=1"], "two values or more"),
        (["seed=1,,2"], "empty"),
        (["seed=1k,1000"], "the same scenario"),
        (["seed=1,2", "seed=3,4"], "twice"),
        (["seed=[1,2"], "not closed"),
        (["model.layers=1,0"], "--vary model.layers=0"),
    ],
)
def test_a_bad_vary_is_refused(stage, varied, words):
    with pytest.raises(BadInput, match=words):
        arms(stage, *varied)


def failed_run(parent, fired=(), **changes):
    faults = [{"kind": "skip", "fired": one} for one in fired]
    return write_run(parent, scenario(**changes), failure=STALL, faults=faults)


@pytest.mark.parametrize(
    ("failure", "runs", "verdict", "words"),
    [
        (STALL, 2, "inconclusive", "budget of 2 runs ran out"),
        (STALL, 4, "pass", "budget of 4 runs ran out"),
        (STALE, 99, "inconclusive", "did not come back in 20 runs, which had wrong_result"),
    ],
)
def test_shrink_keeps_to_its_budget_and_passes_only_with_a_result(
    stage, failure, runs, verdict, words
):
    failed = Failed.read(str(failed_run(stage.out / "runs")))
    result = stage.play(lambda of: {"failure": failure}, shrink, failed, Budget(runs=runs))
    assert result["verdict"] == verdict and words in result["reason"]
    assert len(stage.ran) <= runs
    assert load_scenario(result["scenario"]).workload.steps == result["after"]["steps"]


def test_sweep_and_shrink_say_that_a_failure_was_injected(tmp_path, monkeypatch):
    def script(of):
        return {"failure": STALL, "injected": True}

    stage = Stage(tmp_path, monkeypatch)
    swept = stage.play(script, sweep, arms(stage, "seed=1,2"), 1)
    assert swept["injected"] and swept["findings"][0]["injected"]
    assert swept["reason"].endswith("the failure was injected in 2 runs")
    stage.out = tmp_path / "shrink"
    failed = Failed.read(str(failed_run(tmp_path / "runs")))
    shrunk = stage.play(script, shrink, failed, Budget(runs=4))
    assert shrunk["injected"] and "(injected " in shrunk["reason"]
    assert "reproduced" not in shrunk["reason"]


def test_a_fault_that_never_fired_cannot_stand_in_for_the_failure(tmp_path):
    faults = [{"kind": "skip", "rank": 0, "step": 1}, {"kind": "hang", "rank": 0, "step": 5}]
    failed = Failed.read(str(failed_run(tmp_path, (True, False), faults=faults)))
    assert [fault.kind for fault in failed.start.faults] == ["skip"]


@pytest.mark.parametrize(("count", "words"), [(0, "no failure"), (1, None), (2, "2 findings")])
def test_shrink_takes_a_campaign_with_one_finding(tmp_path, count, words):
    findings = [{"first_trial": f"/moved/trials/{number:03d}"} for number in range(count)]
    trials = write_campaign(tmp_path, "soak", findings=findings)
    runs = [failed_run(trials) for _ in findings]
    if words is None:
        assert Path(Failed.read(str(tmp_path)).path) == runs[0]
        return
    with pytest.raises(BadInput, match=words):
        Failed.read(str(tmp_path))


def test_a_clean_run_cannot_be_shrunk(tmp_path):
    with pytest.raises(BadInput, match="no failure to keep"):
        Failed.read(str(write_run(tmp_path)))

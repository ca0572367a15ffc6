"""`compare`, on made-up runs."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from stress.campaign.compare.limits import Limit
from stress.cli.compare import command
from stress.errors import BadInput
from tests.campaign.made_up import STALE, STALL, write_campaign, write_run
from tests.running import scenario

STEADY = (100, 101, 99, 102, 98)
DELAY = [{"kind": "delay", "rank": 0, "step": 1, "duration": "1s"}]


def fill(folder, times=STEADY, factor=1.0, **changes):
    for us in times:
        write_run(folder, us=us * factor, **changes)


def changes(result):
    return {failure["title"]: failure["change"] for failure in result["failures"]}


@pytest.mark.parametrize(
    ("times", "factor", "verdict", "judgement"),
    [
        (STEADY, 1.08, "pass", "same"),
        (STEADY, 1.3, "fail", "slower"),
        (STEADY, 0.7, "pass", "faster"),
        ((50, 200, 100, 70, 140), 1.0, "inconclusive", "unclear"),
        ((50, 200, 100, 70, 140), 1.3, "inconclusive", "unclear"),
    ],
)
def test_speed(base, new, judge, times, factor, verdict, judgement):
    fill(base)
    fill(new, times, factor)
    result = judge()
    assert (result["verdict"], {one["judgement"] for one in result["speed"]}) == (
        verdict,
        {judgement},
    )
    dispatch = result["speed"][0]
    assert dispatch["change"] == pytest.approx(factor - 1, abs=0.01)
    assert dispatch["gb_per_s"]["new"] == pytest.approx(10 / factor, rel=0.01)


@pytest.mark.parametrize(
    ("order", "factor", "verdict", "in_turns"),
    [
        ("bn bn bn bn bn", 1.3, "fail", True),
        ("bn nb nb bn nb", 1.3, "fail", True),
        ("bn nb nb bn nb", 1.0, "pass", True),
        ("bb nn bn bn bn", 1.3, "inconclusive", False),
        ("bb bb bn nn nn", 1.3, "inconclusive", False),
    ],
)
def test_runs_in_turns_cancel_drift(base, new, judge, order, factor, verdict, in_turns):
    drift = (50, 200, 100, 70, 140)
    slowed = (us * factor * noise / 100 for us, noise in zip(drift, STEADY, strict=True))
    sides = {"b": (base, iter(drift)), "n": (new, slowed)}
    for minute, letter in enumerate(order.replace(" ", "")):
        folder, times = sides[letter]
        write_run(folder, us=next(times), started_at=at(minute))
    result = judge()
    assert (result["verdict"], result["speed"][0]["in_turns"]) == (verdict, in_turns)
    assert result["speed"][0]["change"] == pytest.approx(factor - 1, abs=0.001)


@pytest.mark.parametrize(
    ("times", "fields", "why"),
    [
        (STEADY[:4], {}, "BASE has 5 and NEW 4"),
        (STEADY, {"gpus": 8}, "the hardware differs (gpus)"),
        (
            STEADY,
            {"shared_gpus": True, "speed": {"shared_gpu": True, "steps_per_s": 1}},
            "shared a GPU",
        ),
    ],
)
def test_speed_that_was_not_judged_is_no_pass(base, new, judge, times, fields, why):
    fill(base)
    fill(new, times, 2.0, **fields)
    result = judge()
    assert (result["verdict"], result["speed"]) == ("inconclusive", [])
    assert why in result["reason"]
    assert judge(failures_only=True)["verdict"] == "pass"


@pytest.mark.parametrize(
    ("other", "key"),
    [
        ({"workload": {"tokens_per_rank": 4}}, "workload.tokens_per_rank"),
        ({"faults": DELAY}, "faults"),
    ],
)
def test_other_work_is_compared_only_when_asked(base, new, judge, other, key):
    fill(base)
    fill(new, factor=2.0, of=scenario(**other))
    assert judge()["verdict"] == "inconclusive" and key in judge()["reason"]
    assert judge(ignored=(key,))["verdict"] == "fail"
    with pytest.raises(BadInput, match="Did you mean 'faults'"):
        judge(ignored=("fautls",))


def test_another_set_up_is_listed_and_another_back_end_does_not_pass_unasked(base, new, judge):
    fill(base, epstress_version="1")
    fill(new, of=scenario(backend="nccl", seed=4, name="other"), epstress_version="2")
    assert judge()["verdict"] == "inconclusive"
    result = judge(ignored=("backend",))
    assert result["verdict"] == "pass"
    assert {one["key"]: one["new"] for one in result["differences"]} == {
        "epstress": ["2"],
        "backend": ["nccl"],
        "seed": ["4"],
    }


def test_one_scenario_with_enough_runs_does_not_speak_for_another(base, new, judge):
    for folder, us in ((base, 100), (new, 900)):
        fill(folder)
        write_run(folder, scenario(route="rail"), us=us)
    assert judge()["reason"].startswith("speed was not judged in 1 scenario")


def test_a_failure_is_not_new_because_an_earlier_release_said_less_of_it(base, new, judge):
    early = {"kind": "stall", "phase": "warmup", "step": None}
    write_run(base, failure=early)
    write_run(new, failure={**early, "call": "dispatch"})
    assert changes(judge()) == {"stall in warmup": "known"}


def test_new_and_fixed_failures(base, new, judge):
    write_run(base, failure=STALL)
    write_run(new, failure=STALE)
    result = judge()
    assert result["verdict"] == "fail"
    assert changes(result) == {
        "wrong_result (stale) in dispatch": "new",
        "stall in dispatch": "fixed",
    }
    assert not result["failures"][1]["significant"]


@pytest.mark.parametrize(
    ("now", "verdict", "change"), [(2, "pass", "known"), (25, "fail", "worse")]
)
def test_a_known_failure_counts_once_it_comes_more_often(base, new, judge, now, verdict, change):
    for folder, count in ((base, 1), (new, now)):
        fill(folder, STEADY * (2 if folder is base else 1))
        fill(folder, [100] * count, failure=STALL)
    result = judge()
    assert (result["verdict"], changes(result)) == (verdict, {"stall in dispatch": change})


def test_an_expected_failure_is_none_and_its_absence_is_one(base, new, judge):
    write_run(base, failure=STALL, verdict="pass")
    write_run(new, failure=STALL, verdict="pass")
    assert judge()["verdict"] == "pass"
    write_run(new, verdict="fail")
    assert changes(judge()) == {"unmet_expectation": "new"}


@pytest.mark.parametrize(
    "fields", [{"failure": STALL}, {"verdict": "inconclusive", "outcome": "not_started"}]
)
def test_two_sides_that_got_nowhere_do_not_pass(base, new, judge, fields):
    fill(base, **fields)
    fill(new, **fields)
    assert judge()["verdict"] == judge(failures_only=True)["verdict"] == "inconclusive"


@pytest.mark.parametrize("damage", ["{", '{"format": 1}', "unfinished"])
def test_a_side_that_is_not_whole_does_not_pass(base, new, judge, damage):
    fill(base)
    trials = write_campaign(new, "repeat", finished=damage != "unfinished")
    fill(trials)
    if damage != "unfinished":
        (write_run(trials) / "verdict.json").write_text(damage)
    assert judge()["verdict"] == "inconclusive"


def soak(folder, factor=1.0, seeds=range(6), failures=(), findings=()):
    trials = write_campaign(folder, "soak", findings=list(findings))
    for seed in seeds:
        of = scenario(
            seed=seed, name=f"{folder.name}-{seed}", workload={"tokens_per_rank": 2**seed}
        )
        us = 10**seed * factor ** (1 + seed / 100)
        write_run(trials, of, us=us, failure=STALL if seed in failures else None)


@pytest.mark.parametrize(
    ("before", "after", "verdict", "change"),
    [
        ({}, {}, "pass", None),
        ({}, {"factor": 1.3}, "fail", None),
        ({}, {"seeds": range(6, 12)}, "inconclusive", None),
        ({}, {"failures": [2]}, "fail", "new"),
        ({}, {"seeds": range(7), "failures": [6]}, "inconclusive", "untried"),
        ({"failures": [2]}, {"failures": [2, 3]}, "inconclusive", "spread"),
        ({"seeds": range(7), "failures": [6]}, {}, "pass", "not_retried"),
        ({}, {"findings": [{"signature": "drift", "kind": "drift", "count": 1}]}, "fail", "new"),
    ],
)
def test_soaks_pair_by_scenario(base, new, judge, before, after, verdict, change):
    soak(base, **before)
    soak(new, **after)
    result = judge()
    assert (result["verdict"], next(iter(changes(result).values()), None)) == (verdict, change)


def test_the_arms_of_sweeps_are_not_mixed(base, new, judge):
    for folder, slow in ((base, 3.0), (new, 4.0)):
        fill(folder, of=scenario(env={"A": "1"}))
        fill(folder, of=scenario(env={"A": "2"}), factor=slow)
    assert sorted(one["judgement"] for one in judge()["speed"]) == ["same"] * 3 + ["slower"] * 3


@pytest.mark.parametrize(
    ("kind", "text", "verdict"),
    [
        ("floor", "dispatch_gb_per_s=9", "pass"),
        ("floor", "dispatch_gb_per_s=11", "fail"),
        ("ceiling", "dispatch_us=110", "pass"),
        ("ceiling", "step_us=390", "fail"),
        ("floor", "combine_gb_per_s=1", "inconclusive"),
    ],
)
def test_limits(base, new, judge, kind, text, verdict):
    fill(base)
    fill(new)
    assert judge(limits=(Limit.parse(kind, text),))["verdict"] == verdict


@pytest.mark.parametrize("text", ["dispatch_us=1", "dispatch_gb_per_s", "dispatch_gb_per_s=nan"])
def test_a_bad_floor_is_refused(text):
    with pytest.raises(BadInput, match="--floor"):
        Limit.parse("floor", text)


def test_the_command_returns_the_verdict_and_takes_a_threshold(base, new):
    fill(base)
    fill(new, factor=1.3)
    for flags, code in (([], 1), (["--threshold", "50%"], 0)):
        arguments = [str(base), str(new), "--json", *flags]
        result = CliRunner().invoke(command, arguments, standalone_mode=False)
        assert (result.return_value, json.loads(result.stdout)["type"]) == (code, "compare")


def test_a_campaign_that_lacks_runs_or_is_unfinished_inside_a_folder_is_no_pass(base, new, judge):
    fill(base)
    fill(write_campaign(new / "a", "repeat", trials=6))
    assert judge()["reason"] == "NEW holds 5 of the 6 runs of a"
    (new / "a/verdict.json").write_text('{"format": 1, "type": "repeat", "finished": false}')
    write_run(new)
    assert judge()["reason"] == "NEW did not finish (a)"


@pytest.mark.parametrize(("slowed", "verdict"), [(5, "fail"), (2, "inconclusive")])
def test_the_mean_of_a_pool_does_not_hide_a_slow_part_of_it(base, new, judge, slowed, verdict):
    for folder, factor in ((base, 1.0), (new, 1.5)):
        trials = write_campaign(folder, "soak")
        for seed in range(40):
            of = scenario(seed=seed, route="rail" if seed < slowed else "direct")
            write_run(trials, of, us=100 * factor ** ((seed < slowed) + seed / 1000))
    result = judge()
    assert result["verdict"] == verdict
    said = "in 5 scenarios on gloo with route = rail" if slowed == 5 else "had +50%"
    assert said in result["reason"]


def at(minute):
    return f"2026-01-01T00:{minute:02d}:00.000+00:00"


# Without the first of a turn, each later two spans a jump in the hosts' speed.
@pytest.mark.parametrize(("lost", "verdict"), [(0, "inconclusive"), (5, "fail"), (11, "fail")])
def test_runs_in_turns_bear_one_that_is_missing(base, new, judge, lost, verdict):
    for minute, us in enumerate(us for us in (50, 200, 100, 70, 140, 90) for _ in "bn"):
        if minute != lost:
            slowed = us * (1.3 + minute / 1000) ** (minute % 2)
            write_run((base, new)[minute % 2], us=slowed, started_at=at(minute))
    result = judge()
    assert (result["verdict"], result["speed"][0]["in_turns"]) == (verdict, True)


@pytest.mark.parametrize("others", [1, 5])
@pytest.mark.parametrize("how", ["nested", "without a verdict"])
def test_runs_that_were_not_read_are_a_doubt(base, new, judge, how, others):
    fill(base, STEADY[:others])
    fill(new, STEADY[:others])
    (new / "plots").mkdir()
    (new / "plots/a.png").touch()
    assert judge(failures_only=True)["verdict"] == "pass"
    if how == "nested":
        unread = write_run(new / "tuesday", failure=STALL).parent
    else:
        ((unread := write_run(new, failure=STALL)) / "verdict.json").unlink()
    result = judge(failures_only=True)
    assert result["verdict"] == "inconclusive" and f"in {unread}:" in result["reason"]


def test_a_copy_of_a_run_is_no_second_run(base, new, judge):
    fill(base)
    first = write_run(new, started_at=at(0))
    for copy in "abcd":
        shutil.copytree(first, new / copy)
    result = judge()
    assert result["verdict"] == "inconclusive" and "BASE has 5 and NEW 1" in result["reason"]
    assert result["warnings"] == ["4 of NEW's folders repeat a run, and were left out"]


def test_a_build_does_not_pass_against_a_copy_of_itself(base, new, judge):
    for minute, us in enumerate(STEADY):
        write_run(base, us=us, started_at=at(minute))
    shutil.copytree(base, new)
    result = judge()
    assert (result["verdict"], result["reason"]) == (
        "inconclusive",
        "BASE and NEW have 5 runs in common",
    )
    assert judge(limits=(Limit.parse("ceiling", "dispatch_us=110"),))["verdict"] == "pass"


@pytest.mark.parametrize("side", ["base", "new"])
@pytest.mark.parametrize("name", ["epstress", "deep_ep"])
def test_a_folder_with_two_builds_does_not_pass(base, new, judge, tmp_path, side, name):
    for folder, version in ((base, "1"), (new, "2")):
        for us in STEADY:
            write_build(folder, name, version, us)
    assert judge()["verdict"] == "pass"
    write_build(tmp_path / side, name, "3", 100)
    result = judge()
    assert result["verdict"] == "inconclusive"
    assert result["reason"].startswith(f"{side.upper()} holds more than one build: {name} is")


def write_build(parent, name, version, us):
    run = write_run(parent, us=us, epstress_version=version if name == "epstress" else "1")
    versions = pa.array([[(name, version)]], pa.map_(pa.string(), pa.string()))
    (run / "ranks").mkdir()
    pq.write_table(pa.table({"versions": versions}), run / "ranks/part-000000.parquet")


def test_earlier_runs_in_a_folder_do_not_stand_for_a_new_set_up(base, new, judge):
    fill(base)
    fill(new)
    fill(new, factor=2.0, of=scenario(env={"A": "1"}))
    assert judge()["reason"].startswith("NEW also holds 5 runs in a set-up that BASE lacks")

"""Slowdowns that no median and no mean shows: in the tail, and in a few of a soak's scenarios."""

import numpy as np
import pytest

from stress.analysis.comparison_outliers import slow_scenarios
from stress.analysis.comparison_speed import Pairing
from stress.analysis.percentiles import CallTimes
from stress.history.parquet import encode
from stress.history.records import PhaseRow
from tests.campaign.compare.test_compare import DELAY, STEADY
from tests.campaign.made_up import trial, write_campaign, write_run
from tests.running import scenario


def summaries(times_s, window):
    """The count, the median, the 99th percentile and the longest of each window."""
    for start in range(0, len(times_s), window):
        some = np.sort(times_s[start : start + window])
        yield len(some), some[len(some) // 2], some[len(some) * 99 // 100], some[-1]


@pytest.mark.parametrize("window", [16, 150, 5000])
@pytest.mark.parametrize("slow_share", [0, 0.002, 0.025])
def test_the_estimate_is_near_the_percentile_of_all_calls(window, slow_share):
    random = np.random.default_rng(window)
    times_s = 1e-3 * random.lognormal(0, 0.1, 20_000)
    times_s[random.random(len(times_s)) < slow_share] *= 4
    calls = CallTimes()
    calls.add(*np.array(list(summaries(times_s, window))).T)
    assert calls.p99_s() == pytest.approx(np.quantile(times_s, 0.99), rel=0.15)


def fill(folder, calls=400, **delays_us):
    """One call in 40 of each phase takes that much longer."""
    for us in STEADY:
        run = write_run(folder, scenario(workload={"steps": calls // 2}), us=us)
        rows = []
        for phase in ("dispatch", "experts", "combine"):
            times_s = (us + delays_us.get(phase, 0) * (np.arange(calls) % 40 == 0)) / 1e6
            about = {"rank": 0, "detail": "summary", "phase": phase, "enter_s": 0, "clock": "host"}
            rows += [
                PhaseRow(**about, count=count, p50_s=p50_s, p99_s=p99_s, max_s=max_s)
                for count, p50_s, p99_s, max_s in summaries(times_s, 16)
            ]
        (run / "phases").mkdir()
        (run / "phases/part-000000.parquet").write_bytes(encode(PhaseRow, run.name, rows))


@pytest.mark.parametrize(
    ("calls", "delays_us", "verdict", "said"),
    [
        (400, {}, "pass", "no rise of p99 over 30% shown"),
        (400, {"dispatch": 250}, "fail", "dispatch p99 is"),
        (100, {"combine": 60}, "fail", "combine p99 is"),
        (400, {"dispatch": 900, "experts": 50}, "fail", "dispatch p99 is"),
        (400, {"dispatch": 250, "experts": 100}, "pass", "p99 was too noisy to judge"),
        (80, {"dispatch": 250}, "pass", "p99 was not judged: too few calls"),
    ],
)
def test_the_tail_is_judged_or_the_result_says_why_not(
    base, new, judge, calls, delays_us, verdict, said
):
    fill(base, calls)
    fill(new, calls, **delays_us)
    result = judge()
    assert result["verdict"] == verdict and said in result["reason"]


@pytest.mark.parametrize("side", ["base", "new"])
@pytest.mark.parametrize("damage", [b"PAR1", b"PAR1 and no more than PAR1"])
def test_a_damaged_part_supports_no_pass_and_hides_no_regression(
    base, new, judge, tmp_path, side, damage
):
    fill(base)
    fill(new)
    part = tmp_path / side / "000/phases/part-000001.parquet"
    part.write_bytes(damage)
    result = judge()
    assert result["verdict"] == "inconclusive" and str(part) in result["reason"]
    write_run(new, scenario(workload={"steps": 200}), verdict="fail")
    assert judge()["verdict"] == "fail"


@pytest.mark.parametrize("odd", [{}, {"faults": DELAY}, {"backend": "nccl"}])
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.6, "inconclusive")])
def test_one_slow_scenario_of_a_soak_does_not_pass(base, new, judge, odd, factor, verdict):
    random = np.random.default_rng(0)
    for folder in (base, new):
        trials = write_campaign(folder, "soak")
        for seed in range(12):
            us = 100 * random.lognormal(0, 0.02) * (factor if (folder, seed) == (new, 3) else 1)
            write_run(trials, scenario(seed=seed, **(odd if seed == 3 else {})), us=us)
    result = judge()
    assert result["verdict"] == verdict
    slow = [one["path"] for one in result["slow_scenarios"]]
    assert slow == [str(new / "trials/003")] * (factor > 1)


@pytest.mark.parametrize("noise", [0.03, 0.15])
def test_noise_alone_seldom_singles_a_scenario_out(noise):
    random, of, alarms = np.random.default_rng(1), scenario(), 0
    for _ in range(100):
        sides = [[[trial(of, us=us)] for us in two] for two in random.lognormal(5, noise, (30, 2))]
        pairings = [Pairing(name="", backend="", has_faults=False, base=b, new=n) for b, n in sides]
        alarms += bool(slow_scenarios(pairings, 0.1, 0.99))
    assert alarms <= 2

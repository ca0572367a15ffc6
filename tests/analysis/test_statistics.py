"""The statistics against published tables, and their error rates against what they promise."""

import numpy as np
import pytest

from stress.analysis import statistics
from stress.analysis.comparison_speed import Pairing, speed_changes
from stress.analysis.trials import TIMES, Trial


@pytest.mark.parametrize(
    ("tail", "freedom", "t"),
    [(0.025, 1, 12.706), (0.025, 4, 2.776), (0.005, 8, 3.355), (0.05, 1e6, 1.645)],
)
def test_student_t(tail, freedom, t):
    assert statistics.t_quantile(tail, freedom) == pytest.approx(t, abs=1e-3)


@pytest.mark.parametrize(
    ("hits", "runs", "interval"),
    [(0, 20, (0, 0.1684)), (3, 20, (0.0321, 0.3789)), (20, 20, (0.8316, 1)), (1, 1, (0.025, 1))],
)
def test_the_interval_of_a_proportion(hits, runs, interval):
    assert statistics.proportion_interval(hits, runs) == pytest.approx(interval, abs=1e-4)


def test_the_interval_of_a_count():
    assert statistics.count_interval(0) == pytest.approx((0, 3.689), abs=1e-3)
    assert statistics.count_interval(10) == pytest.approx((4.795, 18.390), abs=1e-3)


def test_fisher_on_the_lady_tasting_tea():
    assert statistics.more_often_p(4, 4, 0, 4) == pytest.approx(1 / 70)
    assert statistics.more_often_p(3, 4, 1, 4) == pytest.approx(17 / 70)
    assert statistics.more_often_p(0, 0, 0, 0) == 1


def test_holm():
    assert statistics.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_a_shuffle_agrees_with_counting_and_stays_within_its_blocks():
    values, groups = [1, 2, 3, 11, 12, 13], "aaabbb"
    assert statistics.shuffled_p(values, groups, "xxxxxx") == pytest.approx(2 / 20, abs=0.01)
    assert statistics.shuffled_p(values, groups, groups) == 1
    assert statistics.shuffled_p([5] * 6, groups, "xxxxxx") == 1


def judgements(generator, slowdown, noise, runs=5):
    def side(factor):
        times = factor * generator.lognormal(0, noise, (runs, len(TIMES)))
        speeds = (dict(zip(TIMES, row, strict=True)) for row in times)
        return [Trial(path="", verdict="pass", outcome="clean", speed=one) for one in speeds]

    sides = {"base": side(1), "new": side(1 + slowdown)}
    pairing = Pairing(name="", backend="", has_faults=False, **sides)
    return {change.judgement for change in speed_changes([pairing], 0.1, 0.99)}


@pytest.mark.parametrize("noise", [0.04, 0.3])
def test_however_noisy_few_equal_builds_are_accused_and_few_slow_ones_pass(noise):
    generator = np.random.default_rng(1)
    assert sum("slower" in judgements(generator, 0, noise) for _ in range(200)) <= 4
    passed = sum(judgements(generator, 0.3, noise) <= {"same", "faster"} for _ in range(100))
    assert passed <= 5

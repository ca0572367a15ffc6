"""The top of a soak's page."""

import re

import pytest

from stress.campaign.soak.judge import problems_of
from stress.campaign.soak.ledger import TrialOutcome
from stress.history.results.soak import BaselineResult
from tests.campaign.soak.test_judging import FROZEN, count, open_record, result


def page_of(report, record, tmp_path):
    record.save(record.result(None))
    report(tmp_path / "s", "--html", tmp_path / "page.html")
    return (tmp_path / "page.html").read_text()


def test_a_regression_against_the_baseline_is_the_headline(report, tmp_path):
    record = open_record(tmp_path)
    count(record)
    count(record, "fp8")
    assert "<h1>No finding in 2 trials</h1>" in page_of(report, record, tmp_path)
    said = "dispatch is 40% slower in decode"
    record.baseline = BaselineResult(verdict="fail", reason=said, regressions=[said])
    page = page_of(report, record, tmp_path)
    assert re.search(rf"<h1>Regression against the baseline</h1>\s*<p[^>]*>{said}", page)
    assert "No finding" not in page


@pytest.mark.parametrize("trials", [[True, True], [True, False]])
def test_a_finding_is_called_injected_unless_it_also_came_by_itself(report, tmp_path, trials):
    record = open_record(tmp_path)
    for injected in trials:
        problems = problems_of(FROZEN, result("fail", injected=injected), 10)
        count(record, word=TrialOutcome.FAILED, problems=tuple(problems))
    assert record.result(None).injected is all(trials)
    assert (">injected in 2 trials" in page_of(report, record, tmp_path)) is all(trials)


def test_a_damaged_line_of_the_ledger_costs_only_its_own_trial(report, tmp_path):
    record = open_record(tmp_path)
    count(record)
    count(record, "fp8")
    record.save(record.result(None))
    (part,) = (tmp_path / "s").glob("ledger/*.jsonl")
    part.write_bytes(part.read_bytes()[:-40])
    page = page_of(report, record, tmp_path)
    assert "part-000000.jsonl: a line is damaged" in page and "clean: 1" in page

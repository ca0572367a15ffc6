"""A run's codes, as the runner sets them and as they are recovered from an older folder."""

import pytest

from stress.analysis.verdict import RunFacts
from stress.kinds import Outcome
from stress.runner.document import reason_code
from stress.runner.folder import UNFINISHED
from tests.campaign.made_up import run_result
from tests.running import scenario


@pytest.mark.parametrize(
    ("require", "seen", "code"),
    [
        ({"hosts": 2, "gpus": 8}, {"hosts": 2, "gpus": 0}, "require.gpus"),
        ({"hosts": 2, "gpus": 8}, {"hosts": 1, "gpus": 0}, "require.hosts"),
        ({"hosts": 2}, {"hosts": 1, "cut_short": UNFINISHED}, "require.hosts"),
        ({"transport": "rdma"}, {"cut_short": UNFINISHED}, "unfinished"),
        ({"transport": "rdma"}, {"cut_short": "interrupted by SIGINT"}, None),
        ({"hosts": 2}, {"hosts": 1, "survival_problem": "a survivor stalled"}, None),
    ],
)
def test_the_code_names_what_decided_the_verdict(require, seen, code):
    happened = RunFacts(outcome=Outcome.INTERRUPTED, **{"cut_short": "stopped", **seen})
    assert reason_code(scenario(require=require), happened) == code


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        ("the driver was killed, could no longer write here, or is still running", "unfinished"),
        ("require.gpus is 8, and the run had 0", "require.gpus"),
        ("require.transport could not be proved", "require.transport"),
        ("6 clean steps, every row checked", None),
    ],
)
def test_an_older_run_gets_its_code_and_keeps_its_json(reason, code):
    result = run_result(reason=reason)
    assert result.reason_code == code and "reason_code" not in result.as_json()
    assert run_result(reason=reason, reason_code=None).reason_code is None


def test_a_real_run_says_which_requirement_it_could_not_meet(run):
    result = run(topology={"nodes": 1, "ranks_per_node": 1}, require={"gpus": 8})
    assert (result["verdict"], result["reason_code"]) == ("fail", "require.gpus")

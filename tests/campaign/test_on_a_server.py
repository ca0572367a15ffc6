"""Every campaign's arithmetic and pages with a `server`. A stand-in gives the answers."""

from functools import partial

import pytest
import yaml

from stress.campaign.compare.campaign import Rules, compare
from stress.campaign.compare.limits import Limit
from stress.campaign.repeat import repeat
from stress.campaign.series import Session
from stress.campaign.shrink.campaign import Budget, Failed, shrink
from stress.campaign.soak.campaign import soak
from stress.campaign.soak.loading import load_text
from stress.campaign.soak.plan import SoakPlan
from stress.errors import BadInput
from stress.history.reader import Folder
from stress.launch.cluster import Cluster
from stress.report.html.render import render
from stress.report.results import open_result
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options
from tests.running import merged
from tests.serving import SHORT, run_server, server_scenario
from tests.targets.server.stand_in import StandIn, serving


@pytest.fixture
def session(tmp_path):
    return Session(Options(out=str(tmp_path)), Cluster("local"), Interrupt())


def campaign(**changes):
    return load_text(yaml.safe_dump(merged(SHORT, changes)), "campaign.yaml")


def test_a_soak_draws_a_time_and_a_rank_and_expects_that_rank():
    keys = {"server": {"command": "x", "plugin": True}, "soak": {"faults": {"hang": 1, "skip": 1}}}
    with pytest.raises(BadInput, match="give ranks_per_node"):
        campaign(**keys)
    for trial in campaign(**keys, topology={"ranks_per_node": 4}).examples:
        (fault,) = trial.scenario.faults
        assert 0 < fault.at < 0.5 and trial.scenario.expect.culprit.rank == fault.rank
        assert trial.lethal and not trial.hollow


def test_a_soak_finds_a_silent_failure(session):
    stand_in = StandIn()
    stand_in.behaviour = "short"
    with serving(stand_in) as url:
        result = soak(SoakPlan(loaded=campaign(server={"url": url}), trials=1), session)
    assert result.verdict == "fail" and "ended as truncated" in result.findings[0].message
    assert "Latency and /health over time" in render(open_result(result.path))


def test_trials_on_a_url_share_one_reference(session, tmp_path):
    with serving(stand_in := StandIn()) as url:
        run = partial(run_server, session.cluster, tmp_path, keep=True, server={"url": url})
        run().assert_clean()
        stand_in.shift = lambda rank: -1.0
        assert run(deadlines={"step": "2s"})["failure"]["kind"] == "wrong_result"


def test_shrink_takes_away_the_load_that_does_not_matter(session, tmp_path):
    stand_in = StandIn()
    stand_in.behaviour = "error"
    workload = {"duration": "20s", "requests": {"burst": {"size": 4}, "cancel": 0.1}}
    with serving(stand_in) as url:
        failed = run_server(session.cluster, tmp_path, server={"url": url}, workload=workload)
        result = shrink(Failed.read(failed["path"]), Budget(runs=5), session)
    assert result.verdict == "pass" and result.after.requests < result.before.requests / 5
    assert "workload.requests.burst" in {change.key for change in result.did_not_matter}
    assert "Down to" in render(open_result(result.path))


def test_compare_pairs_two_servers_and_judges_their_tokens(session):
    sides = []
    for gap_s in (0.002, 0.02):
        with serving(StandIn(gap_s)) as url:
            scenario = server_scenario(server={"url": url})
            sides.append(Folder.open(repeat(scenario, 1, session).path))
    result = compare(*sides, Rules(limits=(Limit("ceiling", "token_gap_us", 5000),)))
    assert (result.verdict, result.scenarios) == ("fail", 1) and "token_gap_us" in result.reason

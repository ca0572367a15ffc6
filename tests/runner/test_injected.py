"""A failure that a fault can have caused is called injected, and never reproduced."""

import io

import pytest
from rich.console import Console

from stress import api
from stress.analysis.injection import is_injected
from stress.analysis.wrong_data import wrong_data_beside
from stress.campaign.repeat import repeat
from stress.campaign.series import Session
from stress.history.records import FailureRow
from stress.report.terminal.run import print_summary
from stress.report.terminal.series import print_repeat
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options
from stress.scenario.loading import load_scenario
from tests.running import ROOT, epstress, scenario

RANK, LINK = {"rank": 1, "step": 2}, {"link": [0, 1], "step": 2}


def shown(view, document):
    screen = io.StringIO()
    view(document, Console(file=screen))
    return screen.getvalue().replace(dict(document)["path"], "")


@pytest.mark.parametrize(
    ("fault", "kind", "step", "waited_s", "injected"),
    [
        ({"kind": "kill", **RANK}, "process_died", 2, 0.1, True),
        ({"kind": "kill", **RANK}, "wrong_result", 2, 0.1, False),
        ({"kind": "kill", **RANK}, "process_died", 0, 0.1, False),
        ({"kind": "hang", **RANK}, "ep_timeout", 2, 100, True),
        ({"kind": "hang", **RANK}, "unknown", 2, 5, True),
        ({"kind": "hang", **RANK}, "illegal_address", 2, 5, False),
        ({"kind": "delay", "duration": "30s", **RANK}, "stall", 2, 20, True),
        ({"kind": "delay", "duration": "50ms", **RANK}, "stall", 2, 20, False),
        ({"kind": "delay", "duration": "15s", **RANK}, "stall", 5, 20, False),
        ({"kind": "corrupt", **RANK}, "wrong_result", 2, 0.1, True),
        ({"kind": "corrupt", **RANK}, "wrong_result", 1, 0.1, False),
        ({"kind": "corrupt", **RANK}, "wrong_result", 3, 0.1, False),
        ({"kind": "corrupt", **RANK}, "stall", 2, 20, False),
        ({"kind": "skip", **RANK}, "dp_batch_mismatch", 2, 0.1, True),
        ({"kind": "partition", **LINK}, "stall", 4, 20, True),
        ({"kind": "partition", **LINK}, "wrong_result", 2, 0.1, False),
        ({"kind": "freeze_node", "node": 0, "duration": "4s"}, "process_died", 0, 0.1, False),
    ],
)
def test_only_a_fault_that_fired_and_can_cause_it_counts(fault, kind, step, waited_s, injected):
    case = scenario(faults=[fault])
    failure = FailureRow(kind=kind, step=step, phase="dispatch", message="", source="")
    assert is_injected(case, {0}, failure, waited_s) is injected
    assert not is_injected(case, set(), failure, waited_s)


@pytest.mark.parametrize(("step", "injected"), [(3, False), (4, True)])
def test_a_late_switch_explains_no_wrong_data_before_its_rebalance(step, injected):
    late = {"kind": "late_switch", "rank": 1, "step": 3}
    case = scenario(workload={"rebalance": {"every": 2}}, faults=[late])
    wrong = FailureRow(kind="wrong_result", step=step, phase="dispatch", message="", source="check")
    assert is_injected(case, {0}, wrong, 0.1) is injected
    assert wrong_data_beside(case, wrong, [wrong], False) is (None if injected else wrong)


@pytest.mark.parametrize(("skip_step", "excused"), [(1, True), (4, False)])
def test_a_wrong_count_is_excused_only_by_a_fault_that_came_before_it(skip_step, excused):
    flip, skip = {"kind": "corrupt", "step": 1}, {"kind": "skip", "step": skip_step}
    case = scenario(faults=[{**flip, "rank": 2}, {**skip, "rank": 3}])
    found = {"kind": "wrong_result", "mismatch": "miscounted", "message": "", "source": "check"}
    wrong = FailureRow(step=2, phase="dispatch", **found)
    assert wrong_data_beside(case, wrong, [wrong], False) is (None if excused else wrong)


@pytest.mark.parametrize("mismatch", ["lost", "misrouted", "altered"])
@pytest.mark.parametrize(
    ("phase", "step", "excused"),
    [("dispatch", 2, True), ("dispatch", 3, False), ("combine", 3, False), ("rebalance", 3, True)],
)
def test_a_flipped_row_excuses_only_its_own_step(mismatch, phase, step, excused):
    flip = {"kind": "corrupt", "phase": phase, **RANK}
    case = scenario(workload={"rebalance": {"every": 2}}, faults=[flip])
    found = {"kind": "wrong_result", "phase": "dispatch", "message": "", "source": "check"}
    first = FailureRow(step=2, mismatch="altered", **found)
    other = FailureRow(step=step, mismatch=mismatch, **found)
    assert wrong_data_beside(case, first, [first, other], False) is (None if excused else other)
    assert wrong_data_beside(case, other, [other], False) is (None if excused else other)


def test_a_run_that_never_started_claims_no_basis(run):
    result = run(backend="tests.nowhere:Missing", reproduction="injected")
    assert result["outcome"] == "not_started"
    assert "basis" not in shown(print_summary, result)


def test_a_real_failure_beside_a_harmless_fault_is_reproduced(run):
    result = run(
        backend="tests.runner.planted:Planted",
        backend_options={"bug": "stale"},
        faults=[{"kind": "delay", "rank": 0, "step": 1, "duration": "10ms"}],
        hunt=["wrong_result"],
    )
    assert (result["injected"], result["faults"][0]["fired"]) == (False, True)
    assert result["reason"].startswith("reproduced after")
    assert "injected" not in shown(print_summary, result)


def test_the_scenario_of_a_triage_does_not_reproduce_its_own_fault(cluster, tmp_path):
    path = tmp_path / "aimed.yaml"
    log = ROOT / "examples/timeout.log"
    assert epstress("triage", log, "--drill", "--scenario", path).returncode == 0
    on_cpus = """backend=gloo topology.nodes=2 topology.ranks_per_node=1 model.hidden=256
        model.layers=1 workload.tokens_per_rank=8 workload.steps=10 workload.routing.rank=1
        deadlines.step=1.5s faults.0.rank=1 faults.0.step=8 expect.failure=stall
        expect.culprit.rank=1"""
    session = Session(Options(out=str(tmp_path)), cluster, Interrupt())
    result = repeat(load_scenario(path, on_cpus.split()), 1, session)
    assert (result.verdict, result.injected) == ("pass", True)
    assert result.failures_per_million is None
    assert result.reason.startswith("injected 1 of 1: ")
    (trial,) = api.load(result.path).trials()
    assert trial.injected is True
    for text in (shown(print_repeat, result), shown(print_summary, trial.document)):
        assert "says nothing of any real cause" in text and "reproduced" not in text

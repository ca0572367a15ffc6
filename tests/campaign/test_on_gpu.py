"""Soak, sweep, shrink and compare on DeepEP, with bugs planted in it."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from stress.campaign.compare.campaign import compare
from stress.campaign.repeat import repeat
from stress.campaign.series import Session
from stress.campaign.shrink.campaign import Budget, Failed, shrink
from stress.campaign.sweep.arms import arms_of
from stress.campaign.sweep.campaign import sweep
from stress.history.reader import Folder
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options
from tests.campaign.soak.soaking import campaign, run_soak
from tests.gpu import on_gpu
from tests.running import merged, scenario, scenario_file

pytestmark = pytest.mark.gpu
HOLDER = (
    "import sys, torch; x = torch.empty(2**28, device='cuda'); print(flush=True); sys.stdin.read()"
)


def planted(bug, **changes):
    one_rank = on_gpu("deepep-ll", topology={"ranks_per_node": 1, "share_gpus": False})
    backend = {"backend": "tests.campaign.planted_on_gpu:Planted", "backend_options": {"bug": bug}}
    return merged(one_rank | backend, changes)


@pytest.fixture
def session(cluster, tmp_path):
    return Session(Options(out=str(tmp_path)), cluster, Interrupt())


def test_a_finding_is_shrunk(run, session):
    topology = {"ranks_per_node": 2, "share_gpus": True}
    delay = {"kind": "delay", "rank": 1, "duration": "1ms"}
    found = run(**planted("altered", topology=topology, faults=[delay]))
    assert found["failure"]["mismatch"] == "altered"
    result = shrink(Failed.read(found["path"]), Budget(repeats=1), session).as_json()
    assert (result["verdict"], result["finished"]) == ("pass", True)
    assert [result["after"][key] for key in ("ranks", "steps", "faults")] == [1, 1, 0]


def test_a_sweep_names_the_option_that_matters(session, tmp_path):
    varied = ["backend_options.bug=none,altered", "backend_options.return_recv_hook=false,true"]
    result = sweep(arms_of(str(scenario_file(tmp_path, **planted("none"))), [], varied), 4, session)
    assert [arm.failed for arm in result.arms] == [0, 0, 4, 4]
    assert result.causes == ["backend_options.bug"]


def test_ranks_of_later_runs_find_dynamo_loaded(run):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    *_, second = (run(**planted("none", env=env)) for _ in range(2))
    imported = Path(second["path"], "logs", "rank-0.log").read_text().split()
    assert any(name.startswith("deep_ep.") for name in imported)
    assert "torch._dynamo" not in imported


@pytest.mark.alone
def test_compare_finds_the_call_that_is_slower(session):
    workload = {"steps": 2000, "cuda_graph": True}
    base, new = (
        Folder.open(repeat(scenario(**planted(bug, workload=workload)), 5, session, None).path)
        for bug in ("none", "slow")
    )
    judged = {one.metric: one.judgement for one in compare(base, new).speed}
    assert judged == {"dispatch_us": "slower", "combine_us": "same", "step_us": "slower"}


@pytest.mark.alone
@pytest.mark.parametrize(
    ("bug", "found"), [("none", []), ("leak", ["drift (gpu_memory) within a trial"])]
)
def test_a_soak_finds_gpu_memory_that_grows(cluster, tmp_path, monkeypatch, bug, found):
    monkeypatch.setattr("stress.campaign.soak.resource_monitor.SAMPLE_EVERY_S", 0)
    base = planted(bug, model={"layers": 1}, workload={"cuda_graph": False})
    # Memory is judged only where sizes are fixed, which a back end of one's own cannot promise.
    monkeypatch.setattr("stress.campaign.soak.resource_monitor.may_grow", lambda *_: False)
    slow = {"delay": {"duration": "200ms", "step": 0, "until_step": 39}}
    loaded = campaign(base=base, vary={"workload.steps": [40]}, faults=slow)
    result = run_soak(cluster, tmp_path, loaded, trials=2)
    assert result["counts"]["inconclusive"] == 0
    assert [one["signature"] for one in result["findings"]] == found


@pytest.mark.alone
def test_a_soak_finds_gpu_memory_that_outlives_a_trial(cluster, tmp_path):
    with contextlib.ExitStack() as holders:

        def after_a_trial(line):
            if "trial 0" in line:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                holder = subprocess.Popen([sys.executable, "-c", HOLDER], **pipes)
                assert holders.enter_context(holder).stdout.readline()

        loaded = campaign(base=planted("none"), grace="1s")
        result = run_soak(cluster, tmp_path, loaded, after_a_trial, trials=3)
    (finding,) = result["findings"]
    assert (finding["signature"], finding["trials"]) == ("not_freed (gpu_memory)", ["s-000001"])

"""From a sweep to a shrunk scenario and a comparison, on real runs of planted bugs."""

from stress.campaign.compare.campaign import compare
from stress.campaign.repeat import failure_in, repeat
from stress.campaign.series import Session
from stress.campaign.shrink.campaign import Budget, Failed, shrink
from stress.campaign.sweep.arms import arms_of
from stress.campaign.sweep.campaign import sweep
from stress.history.reader import Folder
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options
from stress.scenario.loading import load_scenario
from tests.running import scenario_file

PAIR = {"nodes": 1, "ranks_per_node": 2}


def test_a_finding_is_shrunk_and_replayed(run, cluster, tmp_path):
    session = Session(Options(out=str(tmp_path)), cluster, Interrupt())
    found = run(
        backend="tests.campaign.planted:AltersAtCapacity",
        topology=PAIR,
        workload={
            "tokens_per_rank": None,
            "requests": {"burst": {"size": 2}, "prompt": 40, "output": 2},
            "scheduler": {"prefill_chunk": 32, "max_num_seqs": 4},
            "compute": {"attention": "none", "gemm": "none"},
        },
        faults=[{"kind": "delay", "rank": 1, "duration": "1ms"}],
    )
    result = shrink(Failed.read(found["path"]), Budget(repeats=1), session)
    assert (result.verdict, result.finished) == ("pass", True)
    assert set(result.after.as_json().values()) == {0, 1} and result.after.faults == 0
    assert "workload.requests" in [change.key for change in result.did_not_matter]
    again = repeat(load_scenario(result.scenario), 2, session, failure_in(result.path))
    assert (again.reproduced, again.looked_for) == (2, result.looked_for)


def test_the_arms_of_a_sweep_are_ordinary_runs_that_compare(cluster, tmp_path):
    session = Session(Options(out=str(tmp_path)), cluster, Interrupt())
    backend = {"backend": "tests.campaign.planted:StaleWithReuse", "backend_options": {"one_in": 1}}
    source = scenario_file(tmp_path, topology=PAIR, **backend)
    result = sweep(
        arms_of(str(source), [], ["backend_options.reuse_buffers=false,true"]), 1, session
    )
    assert [arm.failed for arm in result.arms] == [0, 1]
    assert not result.distinguishable
    base, new = sorted(result.runs, key=lambda run: run.verdict == "fail")
    comparison = compare(Folder.open(base.path), Folder.open(new.path))
    assert comparison.reason == "new failure: wrong_result (stale) in dispatch"
    assert [one.key for one in comparison.differences] == ["backend_options.reuse_buffers"]

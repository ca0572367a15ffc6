import json

import pytest
from click.testing import CliRunner

from stress.cli.check import command
from stress.errors import BadInput
from stress.limits.reach import out_of_reach
from stress.scenario.loading import builtin_scenarios, load_scenario
from tests.running import scenario


def check(*arguments):
    done = CliRunner().invoke(command, [*arguments, "--json"], standalone_mode=False)
    return done.return_value, json.loads(done.stdout)


def test_a_fault_beyond_the_last_step_is_named():
    assert check("frozen-rank", "--set", "workload.steps=21")[0] == 0
    assert check("frozen-rank", "--set", "workload.duration=1s")[0] == 0
    code, result = check("frozen-rank", "--set", "workload.steps=20", "--set", "expect.step=20")
    assert code == 1
    assert [one["field"] for one in result["violations"]] == ["faults[0].step", "expect.step"]
    assert "workload.steps to 21" in result["violations"][0]["fix"]


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        ("faults.0.step=20", []),
        ("faults.0.step=21", ["faults[0].step"]),
        ("faults.0.step=21 workload.rebalance.mode=background", []),
    ],
)
def test_a_late_switch_after_the_last_rebalance_is_named(changes, fields):
    late = load_scenario("late-switch", ["workload.steps=25", *changes.split()])
    assert [one.field for one in out_of_reach(late)] == fields


def test_a_rebalance_on_one_rank_is_named():
    alone = scenario(
        topology={"nodes": 1, "ranks_per_node": 1}, workload={"rebalance": {"every": 2}}
    )
    assert [one.field for one in out_of_reach(alone)] == ["workload.rebalance"]


@pytest.mark.parametrize("source", ["incident-001-kernels", "cross-node-one-gpu"])
def test_a_hold_that_can_delay_nothing_is_named(source):
    holds = "[{from_rank: 0, to_rank: 8}, {to_rank: 1}, {step: 99}, {from_rank: 0, to_rank: 0}]"
    code, result = check(source, "--set", f"rdma_schedule={holds}")
    fixes = {one["field"]: one["fix"] for one in result["violations"]}
    assert (code, set(fixes)) == (1, {"rdma_schedule[2].step", "rdma_schedule[3].to_rank"})
    assert "8" in fixes["rdma_schedule[3].to_rank"]


@pytest.mark.parametrize(
    ("require", "unmet"),
    [
        ("{hosts: 2, gpus: 16, transport: rdma}", ["hosts", "gpus", "transport"]),
        ("{hosts: 1, gpus: 1, transport: soft-rdma}", []),
        ("{gpus: 0}", []),
    ],
)
def test_a_requirement_that_the_soft_nic_cannot_meet_is_named(require, unmet):
    _, result = check("incident-001-kernels", "--set", f"require={require}")
    assert [one["field"] for one in result["violations"]] == [f"require.{key}" for key in unmet]


def test_no_built_in_has_one():
    assert not [one for name in builtin_scenarios() for one in out_of_reach(load_scenario(name))]


def test_a_campaign_is_checked_as_one_and_not_run_as_a_scenario(tmp_path):
    path = tmp_path / "campaign.yaml"
    path.write_text("soak: {vary: {model.layers: [1, 2]}}")
    code, result = check(str(path))
    assert (code, result["violations"]) == (0, []) and result["values"] >= 2
    assert check(str(path), "--gpu-memory=1MB", "--set=backend=nccl")[0] == 1
    for source in (path, tmp_path, "smoke"):
        with pytest.raises(BadInput, match="give it to epstress soak"):
            load_scenario(source)


@pytest.mark.parametrize(
    ("name", "meant"), [("deepep_high_throughput", "deepep"), ("DeepEP-Low-Latency", "deepep-ll")]
)
def test_an_engines_name_for_a_back_end_leads_to_ours(name, meant):
    with pytest.raises(BadInput, match=f"Did you mean '{meant}'"):
        scenario(backend=name)

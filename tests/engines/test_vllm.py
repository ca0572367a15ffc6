"""A real vLLM under load and faults. Tests that leave it sound pass it on to the next."""

import json
import sys
from pathlib import Path

import pytest

from tests.lab.harness import EPSTRESS
from tests.running import epstress, merged
from tests.serving import run_server

pytestmark = pytest.mark.engines

SERVE = 'vllm serve "$MODEL" --data-parallel-size 2 --enable-expert-parallel --port 18731'
BASE = {
    "server": {"command": SERVE, "plugin": True, "canary_every": "0.5s"},
    "workload": {"duration": "3s", "requests": {"rate": 3, "prompt": 48, "output": 12}},
    "deadlines": {"step": "60s"},
}
# For the runs that must stall.
SHORT_DEADLINE = {"step": "6s"}
ON_RANK_0 = {"requests": {"dp_ranks": [0]}}


@pytest.fixture
def serve(cluster, tmp_path):
    return lambda **changes: run_server(cluster, tmp_path, keep=True, **merged(BASE, changes))


def on_rank_1(kind, **keys):
    return [{"kind": kind, "rank": 1, "at": "0.5s", **keys}]


def test_bursts_cancelled_streams_a_long_prompt_and_a_late_rank_are_clean(serve):
    quiet = {"every": "3s", "duration": "1.5s"}
    requests = {"burst": {"size": 12}, "cancel": 0.3, "quiet": quiet}
    faults = on_rank_1("long_context", tokens=5000) + on_rank_1("delay", duration="0.3s")
    result = serve(workload={"requests": requests}, faults=faults)
    result.assert_clean()
    assert set(result["server"]["requests"]) == {"completed", "cancelled"}
    assert result["server"]["canaries"]["noise"] < 1e-4
    assert [dict(row["versions"]) for row in result.rows("ranks")] == [{"vllm": "0.32.0"}] * 2


def test_a_frozen_rank_is_named_while_health_says_200(serve):
    expect = {"culprit": {"rank": 1}, "server": {"health_wrong": "3s", "recovery": "1m"}}
    result = serve(faults=on_rank_1("freeze"), deadlines=SHORT_DEADLINE, expect=expect)
    assert result.finding == ("stall", [1]) and result["server"]["reused"]
    assert result["verdict"] == "fail" and "expect.server.health_wrong" in result["reason"]
    assert result["server"]["coping"]["hung_requests"] > 0


def test_a_hung_rank_is_named_with_the_call_that_it_missed(serve):
    expect = {"culprit": {"rank": 1}, "phase": "combine", "server": {"recovery": "1m"}}
    faults = on_rank_1("hang", phase="combine")
    result = serve(faults=faults, deadlines=SHORT_DEADLINE, expect=expect)
    assert result["verdict"] == "pass" and result["injected"], result["reason"]
    assert "Worker_DP1" in Path(result["path"], "logs", "stacks.log").read_text()


def test_an_idle_rank_that_alters_its_combine_is_named(serve):
    result = serve(faults=on_rank_1("corrupt", phase="dummy_batch"), workload=ON_RANK_0)
    assert result.finding == ("wrong_result", [1])
    assert {row["status"] for row in result.rows("requests", role="load")} <= {200, None}


def test_a_skipped_dummy_batch_is_a_deadlock(serve):
    faults = on_rank_1("skip", phase="dummy_batch")
    result = serve(faults=faults, workload=ON_RANK_0, deadlines=SHORT_DEADLINE)
    assert result.finding == ("stall", [1]) and result["server"]["coping"]["recovery_s"] is None


def test_a_killed_rank_is_named_without_the_plugin_and_vllm_exits_with_0(serve):
    result = serve(server={"plugin": False}, faults=on_rank_1("kill"), deadlines={"step": "30s"})
    assert result.finding == ("process_died", [1])
    assert result["server"]["coping"]["exit_codes"] == [0]
    left = [one.removeprefix("node 0: ") for one in result["server"]["coping"]["leftovers"]]
    # Whether vLLM's own cleaning wins the race with its shutdown differs from run to run.
    assert not any(Path(one).exists() for one in left)


def test_the_plugin_refuses_a_vllm_that_lacks_one_of_its_hooks(serve, tmp_path):
    script = tmp_path / "other_release.py"
    script.write_text(
        "from vllm.model_executor.layers.fused_moe import modular_kernel\n"
        "from vllm.plugins import load_general_plugins\n"
        "del modular_kernel.FusedMoEKernelModularImpl._prepare\n"
        "load_general_plugins()\n"
    )
    python = '"$(dirname "$(command -v vllm)")/../vllm/bin/python"'
    result = serve(server={"command": f"VLLM_TARGET_DEVICE=cpu {python} {script}"})
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "not_started")
    assert "does not fit vLLM 0.32.0" in result["reason"] and "_prepare" in result["reason"]


def test_a_cut_link_is_named_in_a_job_on_two_nodes(tmp_path):
    submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--"]
    run = ["run", "vllm-cut-link", "--allow-commands", "--out", tmp_path, "--run-id", "cut"]
    done = epstress("lab", "--nodes", 2, "--", *submit, *EPSTRESS, *run, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    culprit = json.loads((tmp_path / "cut" / "verdict.json").read_text())["culprit"]
    assert (culprit["kind"], culprit["nodes"]) == ("link", [0, 1])

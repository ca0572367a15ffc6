"""The cluster faults and the blame that need no lab, on embedded Ray."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from stress.errors import BadInput
from stress.machine.processes import look_up
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from tests.lab.test_switch import eventually
from tests.running import Result, epstress, scenario, scenario_file


def events(result):
    return [row["event"] for row in sorted(result.rows("faults"), key=lambda row: row["time_s"])]


def alive(result):
    processes = (look_up(row["pid"]) for row in result.rows("ranks"))
    return [process for process in processes if process and process.state != "Z"]


@pytest.fixture
def run_command(cluster, tmp_path):
    def run(inject="echo in >> $0", heal="echo out >> $0", deadlines=None, **fields):
        os.environ.pop("PYTEST_CURRENT_TEST", None)
        marks = tmp_path / "marks"
        inject, heal = (["sh", "-c", script, str(marks)] for script in (inject, heal))
        fault = {"kind": "command", "step": 2, "inject": inject, "heal": heal, **fields}
        case = scenario(faults=[fault], deadlines=deadlines or {})
        options = Options(out=str(tmp_path), allow_commands=True)
        result = Result(run_scenario(case, options, cluster, Interrupt()))
        return result, marks.read_text().split() if marks.exists() else []

    return run


def test_a_slow_command_is_no_stall_and_is_healed_at_the_end(run_command):
    result, marks = run_command(inject="sleep 3; echo in >> $0", deadlines={"step": "2.5s"})
    result.assert_clean()
    assert (marks, events(result)) == (["in", "out"], ["armed", "fired", "undone"])


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"inject": "echo no such port; exit 3"}, "exited with code 3: no such port"),
        ({"inject": "sleep 60", "timeout": "1s"}, "did not end in 1 s"),
    ],
)
def test_a_command_that_fails_is_healed_and_is_no_pass(run_command, fields, said):
    result, marks = run_command(**fields)
    assert (result["verdict"], marks, events(result)) == (
        "inconclusive",
        ["out"],
        ["armed", "undone"],
    )
    assert said in result["reason"]


def test_a_heal_that_fails_is_no_pass(run_command):
    result, _ = run_command(heal="exit 1", node=1, duration="10ms")
    assert (result["verdict"], events(result)) == ("inconclusive", ["armed", "fired"])
    assert "may still be in force" in result["reason"]


def test_commands_need_the_flag(tmp_path):
    touch = ["touch", str(tmp_path / "touched")]
    path = scenario_file(tmp_path, faults=[{"kind": "command", "inject": touch, "heal": touch}])
    done = epstress("run", path, "--out", tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [path])
    assert "--allow-commands" in done.stderr


def test_a_network_fault_is_refused_outside_a_lab(run):
    with pytest.raises(BadInput, match="only inside `epstress lab`"):
        run(faults=[{"kind": "partition", "node": 1}])


def test_a_node_that_thaws_in_time_is_clean(run):
    result = run(faults=[{"kind": "freeze_node", "node": 1, "step": 2, "duration": "1s"}])
    result.assert_clean()
    times = {row["event"]: row["time_s"] for row in result.rows("faults")}
    assert times["undone"] > times["fired"] > times["armed"]
    assert result["stragglers"] == []


@pytest.mark.parametrize(
    ("node", "kind", "failure"),
    [(0, "kill", "process_died"), (1, "corrupt", "wrong_result")],
)
def test_a_pause_under_the_deadline_does_not_take_a_ranks_blame(run, node, kind, failure):
    pause = {"kind": "freeze_node", "node": node, "step": 5, "duration": "3s"}
    expect = {"failure": failure, "culprit": {"rank": 3}}
    result = run(faults=[pause, {"kind": kind, "rank": 3, "step": 5}], expect=expect)
    assert (result["verdict"], result.finding) == ("pass", (failure, [3])), result["reason"]


def test_an_agent_that_answers_late_does_not_take_the_blame_for_a_hang(cluster, tmp_path):
    """Only the agent stops, from well into the stall until well after the deadline."""
    stopped = []

    def stop_the_agent(progress):
        if progress.steps >= 2 and not stopped:
            pid = cluster.fleet.call_all("execute", os.getpid, timeout_s=20)[0]
            script = f"sleep 1.5; kill -STOP {pid}; sleep 3.2; kill -CONT {pid}"
            stopped.append(subprocess.Popen(["sh", "-c", script]))

    case = scenario(faults=[{"kind": "hang", "rank": 3, "step": 2}], deadlines={"step": "4s"})
    options = Options(out=str(tmp_path))
    result = Result(run_scenario(case, options, cluster, Interrupt(), stop_the_agent))
    assert stopped[0].wait() == 0
    assert result.finding == ("stall", [3])


def test_a_fault_on_a_node_that_is_already_dead_does_not_fire(run):
    faults = [{"kind": kind, "node": 1, "step": 2} for kind in ("kill_node", "freeze_node")]
    result = run(faults=faults, expect={"culprit": {"node": 1}})
    assert [fault["fired"] for fault in result["faults"]] == [True, False]
    assert result["verdict"] == "inconclusive" and "already dead" in result["warnings"][0]


def test_a_late_rank_is_a_straggler_and_a_hot_one_is_not(run):
    delay = {"kind": "delay", "rank": 3, "step": 2, "until_step": 9, "duration": "100ms"}
    routing = {"kind": "hot_rank", "rank": 0, "share": 0.99}
    workload = {"steps": 12, "tokens_per_rank": [256, 0, 256, 256], "routing": routing}
    result = run(faults=[delay], workload=workload)
    result.assert_clean()
    assert result["stragglers"] == [3]


def test_too_few_steps_cannot_show_that_there_is_no_straggler(run):
    result = run(workload={"steps": 4}, expect={"stragglers": []})
    assert result["verdict"] == "inconclusive"
    assert "5 checked steps" in result["reason"]


def test_dropped_messages_on_two_rails_are_one_link(run):
    drops = [{"kind": "drop", "from_rank": a, "to_rank": a - 8, "step": 1} for a in (12, 15)]
    topology = {"ranks_per_node": 8}
    result = run(topology=topology, route="rail", faults=drops, deadlines={"step": "3s"})
    culprit = result["culprit"]
    assert (culprit["kind"], culprit["nodes"], culprit["ranks"]) == ("link", [0, 1], [4, 7, 12, 15])
    assert [fault["fired"] for fault in result["faults"]] == [True, True]


@pytest.mark.parametrize(("kind", "node"), [("kill_node", 0), ("freeze_node", 1)])
def test_a_lost_node_is_the_culprit_and_leaves_nothing(run, kind, node):
    fault = {"kind": kind, "node": node, "step": 2, "phase": "combine"}
    result = run(faults=[fault], deadlines={"step": "2s"}, expect={"culprit": {"node": node}})
    assert result["verdict"] == "pass", result["reason"]
    assert (result["failure"]["step"], result["failure"]["phase"]) == (2, "combine")
    assert events(result) == ["armed", "fired", "undone"]
    assert eventually(lambda: not alive(result))


def test_a_frozen_node_thaws_when_its_holder_is_killed():
    script = (
        "import sys, time; from stress.faults.actions.process import *\n"
        "pid, ticks = map(int, sys.argv[1:])\n"
        "order = ProcessOrder(kind='freeze_node', agent_pid=pid, agent_start_ticks=ticks)\n"
        "guard = FaultProcess(order)\n"
        "guard.start(); time.sleep(120)"
    )
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as node:
        assert eventually(psutil.Process(node.pid).children)
        pids = [node.pid, psutil.Process(node.pid).children()[0].pid]
        arguments = map(str, (node.pid, look_up(node.pid).start_ticks))
        with subprocess.Popen([sys.executable, "-c", script, *arguments]) as holder:
            stopped = eventually(lambda: {look_up(pid).state for pid in pids} == {"T"})
            holder.send_signal(signal.SIGKILL)
        assert stopped
        assert eventually(lambda: "T" not in {look_up(pid).state for pid in pids})

"""Scenarios through `epstress submit` and `ray job submit`, in labs of two and of four nodes.

A job spends half a minute on its start, so the faults of one lab share a job: this file.
"""

import json
import sys

import psutil
import pytest

from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from tests.lab.harness import EPSTRESS
from tests.lab.submitting import Submitter, rules_of_the_switch
from tests.lab.test_switch import eventually
from tests.running import Result, heaps_of_agents, scenario, scenario_file

DEADLINE_S = 3
HERE = "tests.lab.test_jobs"
LINKS = {2: [0, 1], 4: [1, 2]}
JOB_ENV = {2: {"GLIBC_TUNABLES": "glibc.malloc.mxfast=64"}, 4: {}}


def in_the_job(nodes, out):
    cases = {
        "clean": ([], 30),
        "link": ([{"kind": "partition", "link": LINKS[nodes]}], DEADLINE_S),
        "isolated": ([{"kind": "partition", "node": 1}], DEADLINE_S),
        "short": ([{"kind": "partition", "node": 1, "duration": "2s"}], 30),
        "killed": ([{"kind": "kill_node", "node": nodes - 1}], DEADLINE_S),
    }
    with Cluster() as cluster:
        for name, (faults, deadline_s) in cases.items():
            case = scenario(
                topology={"nodes": nodes},
                deadlines={"step": deadline_s},
                faults=[{"step": 3, **fault} for fault in faults],
            )
            run_scenario(case, Options(out=out, run_id=name), cluster, Interrupt())
            if name == "clean":
                assert heaps_of_agents(cluster) == [1] * nodes


def submit(lab, options, *words):
    return lab.run("ray", "job", "submit", "--working-dir", ".", *options, "--", "python", *words)


def verdict(folder, run_id="job"):
    return Result(json.loads((folder / run_id / "verdict.json").read_text()))


def test_submit_gives_0_for_a_pass_and_keeps_its_results(lab2, tmp_path):
    """The scenario is a local file, and `--out` is left at its relative default."""
    words = ["run", scenario_file(tmp_path).name, "--run-id", "job"]
    done = lab2.run(*EPSTRESS, "submit", "--", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout[:4]) == (0, "PASS"), done.stderr
    result = verdict(tmp_path / "results")
    result.assert_clean()
    assert result["warnings"] == []


def test_submit_gives_1_for_a_failure_and_prints_its_verdict(lab2, tmp_path):
    fault = {"kind": "kill", "rank": 1, "step": 1}
    path = scenario_file(tmp_path, topology={"nodes": 1}, faults=[fault])
    words = ["run", path, "--out", tmp_path, "--run-id", "job"]
    done = lab2.run(*EPSTRESS, "submit", "--json", "--", *words)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout) == verdict(tmp_path)
    assert verdict(tmp_path).finding == ("process_died", [1])


def in_processes_of_runs():
    """The lab has a process namespace of its own, so these are all on its nodes."""
    marks = (
        "stress.targets.synthetic.rank.fork_server",
        "ray::Agent",
        "stress.cli.submitted",
        "stress.faults.actions.process",
    )
    commands = (" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
    return [command for command in commands if any(mark in command for mark in marks)]


def on_head_drop_the_connection_and_then_stop(path, out):
    submitter = Submitter("run", path, "--out", out, "--run-id", "job")
    submitter.wait_for("the job is")
    submitter.relay.cut()
    submitter.wait_for("connection lost")
    submitter.relay.is_up = True
    submitter.wait_for("connected again")
    assert eventually(rules_of_the_switch, deadline_s=150)
    return in_processes_of_runs(), *submitter.press_ctrl_c()


def test_a_stopped_job_gives_3_and_leaves_no_process_and_no_rule(lab2, tmp_path):
    faults = [{"kind": "partition", "node": 1, "step": 3}]
    path = scenario_file(tmp_path, faults=faults, deadlines={"step": "10m"})
    processes, code, stdout, log = lab2.call(
        HERE, "on_head_drop_the_connection_and_then_stop", str(path), str(tmp_path)
    )
    # On each node: an agent, a fork server and two ranks.
    assert len(processes) > 4 * lab2.nodes
    assert eventually(lambda: not lab2.call(HERE, "in_processes_of_runs"), deadline_s=30)
    assert eventually(lambda: not lab2.rules())
    result = verdict(tmp_path)
    assert (code, result["verdict"], result["outcome"]) == (3, "inconclusive", "interrupted"), log
    assert json.loads(stdout) == result
    assert log.count("Running entrypoint") == 1


@pytest.fixture(scope="module", params=[2, 4])
def results(request, tmp_path_factory):
    lab, out = request.getfixturevalue(f"lab{request.param}"), tmp_path_factory.mktemp("job")
    options = ["--runtime-env-json", json.dumps({"env_vars": JOB_ENV[lab.nodes]})]
    done = submit(lab, options, "-m", HERE, lab.nodes, out)
    assert done.returncode == 0, done.stdout
    assert lab.rules() == []
    return {folder.name: verdict(out, folder.name) for folder in out.iterdir()}


def culprit_of(result):
    assert (result["verdict"], result["steps_completed"]) == ("fail", 3), result["reason"]
    assert result["failure"]["detected_after_s"] < DEADLINE_S + 5
    # A network fault is undone only once the links have been probed and the culprit is named.
    times_s = {row["event"]: row["time_s"] for row in result.rows("faults")}
    assert times_s["undone"] - times_s["fired"] < DEADLINE_S + 5
    return result["culprit"]["kind"], result["culprit"]["nodes"]


def test_a_clean_run_has_a_host_for_each_node(results):
    result = results["clean"]
    result.assert_clean()
    assert (result["stragglers"], result["slow_links"]) == ([], [])
    hosts = {row["host"] for row in result.rows("ranks")}
    assert hosts == {f"node{n}" for n in range(result["nodes"])}


def test_the_ranks_have_the_jobs_own_settings_for_malloc(results):
    result = results["clean"]
    seen = {dict(row["env"]).get("GLIBC_TUNABLES") for row in result.rows("ranks")}
    assert seen == {JOB_ENV[result["nodes"]].get("GLIBC_TUNABLES")}


def test_a_partitioned_link_is_the_culprit(results):
    assert culprit_of(results["link"]) == ("link", LINKS[results["link"]["nodes"]])


def test_an_isolated_node_is_the_culprit_if_others_can_vouch_for_each_other(results):
    result = results["isolated"]
    assert culprit_of(result) == (("node", [1]) if result["nodes"] == 4 else ("link", [0, 1]))


def test_a_killed_node_is_the_culprit(results):
    assert culprit_of(results["killed"]) == ("node", [results["killed"]["nodes"] - 1])


def test_a_short_partition_heals_and_the_data_is_right(results):
    result = results["short"]
    result.assert_clean()
    assert (result["steps_completed"], result["checks"]["batches"]) == (6, 6 * 2 * result["ranks"])
    assert max(row["max_s"] for row in result.rows("phases", detail="summary")) > 0.5
    assert (result["stragglers"], result["slow_links"]) == ([], [])


if __name__ == "__main__":
    in_the_job(int(sys.argv[1]), sys.argv[2])

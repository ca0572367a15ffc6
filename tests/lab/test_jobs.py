"""Scenarios through the real `ray job submit`, in labs of two and of four nodes.

A job spends half a minute on its start, so the faults of one lab share a job: this file.
"""

import json
import sys

import psutil
import pytest

from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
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


def submit_run(lab, folder, *options, **changes):
    path = scenario_file(folder, **changes)
    return submit(lab, options, "-m", "stress", "run", path, "--out", folder, "--run-id", "job")


def verdict(folder, run_id="job"):
    return Result(json.loads((folder / run_id / "verdict.json").read_text()))


def test_the_command_passes_as_a_job(lab2, tmp_path):
    done = submit_run(lab2, tmp_path)
    assert done.returncode == 0, done.stdout
    verdict(tmp_path).assert_clean()


def in_processes_of_runs():
    """The lab has a process namespace of its own, so these are all on its nodes."""
    marks = (
        "stress.targets.synthetic.rank.fork_server",
        "ray::Agent",
        "stress run",
        "stress.faults.actions.process",
    )
    commands = (" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
    return [command for command in commands if any(mark in command for mark in marks)]


def test_a_stopped_job_leaves_no_process_and_no_rule(lab2, tmp_path):
    options = ["--no-wait", "--submission-id", "to-be-stopped"]
    faults = [{"kind": "partition", "node": 1, "step": 3}]
    submit_run(lab2, tmp_path, *options, faults=faults, deadlines={"step": "10m"})
    assert eventually(lab2.rules, deadline_s=150)
    # On each node: an agent, a fork server and two ranks.
    assert len(lab2.call(HERE, "in_processes_of_runs")) > 4 * lab2.nodes
    lab2.output("ray", "job", "stop", "to-be-stopped")
    assert eventually(lambda: not lab2.call(HERE, "in_processes_of_runs"), deadline_s=30)
    assert eventually(lambda: not lab2.rules())
    result = verdict(tmp_path)
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "interrupted")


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

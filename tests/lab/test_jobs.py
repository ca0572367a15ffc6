"""Scenarios through the real `ray job submit`, in labs of two and of four nodes."""

import json

import psutil
import pytest

from tests.lab.test_switch import eventually
from tests.running import Result, scenario_file

DEADLINE_S = 3
HERE = "tests.lab.test_jobs"


@pytest.fixture(params=[2, 4])
def lab(request):
    return request.getfixturevalue(f"lab{request.param}")


def submit(lab, folder, *options, fault=None, deadline_s=DEADLINE_S):
    path = scenario_file(
        folder,
        topology={"nodes": lab.nodes},
        deadlines={"step": deadline_s},
        faults=[{"step": 3, **fault}] if fault else [],
    )
    run = ["python", "-m", "stress", "run", path, "--out", folder, "--run-id", "job"]
    return lab.run("ray", "job", "submit", "--working-dir", ".", *options, "--", *run)


def verdict(folder):
    return Result(json.loads((folder / "job" / "verdict.json").read_text()))


def events(result):
    return {row["event"]: row["time_s"] for row in result.rows("faults")}


def culprit_of(lab, folder, fault):
    done = submit(lab, folder, fault=fault)
    result = verdict(folder)
    assert (done.returncode, result["outcome"]) == (1, "failed"), done.stdout
    assert result["steps_completed"] == 3
    assert result["failure"]["detected_after_s"] < DEADLINE_S + 5
    # A network fault is undone only once the links have been probed and the culprit is named.
    assert events(result)["undone"] - events(result)["fired"] < DEADLINE_S + 5
    assert lab.rules() == []
    return result["culprit"]["kind"], result["culprit"]["nodes"]


def test_a_clean_job_passes_with_a_host_for_each_node(lab, tmp_path):
    done = submit(lab, tmp_path, deadline_s=30)
    assert done.returncode == 0, done.stdout
    result = verdict(tmp_path)
    result.assert_clean()
    assert (result["stragglers"], result["slow_links"]) == ([], [])
    assert {row["host"] for row in result.rows("ranks")} == {f"node{n}" for n in range(lab.nodes)}


def test_a_partitioned_link_is_the_culprit(lab, tmp_path):
    link = [1, 2] if lab.nodes == 4 else [0, 1]
    assert culprit_of(lab, tmp_path, {"kind": "partition", "link": link}) == ("link", link)


def test_an_isolated_node_is_the_culprit_if_others_can_vouch_for_each_other(lab, tmp_path):
    expected = ("node", [1]) if lab.nodes == 4 else ("link", [0, 1])
    assert culprit_of(lab, tmp_path, {"kind": "partition", "node": 1}) == expected


def test_a_killed_node_is_the_culprit(lab, tmp_path):
    node = lab.nodes - 1
    assert culprit_of(lab, tmp_path, {"kind": "kill_node", "node": node}) == ("node", [node])


def test_a_short_partition_heals_and_the_data_is_right(lab, tmp_path):
    fault = {"kind": "partition", "node": 1, "duration": "2s"}
    done = submit(lab, tmp_path, fault=fault, deadline_s=30)
    assert done.returncode == 0, done.stdout
    result = verdict(tmp_path)
    result.assert_clean()
    assert (result["steps_completed"], result["checks"]["batches"]) == (6, 6 * 2 * 2 * lab.nodes)
    assert max(row["max_s"] for row in result.rows("phases", detail="summary")) > 0.5
    assert (result["stragglers"], result["slow_links"], lab.rules()) == ([], [], [])


def in_processes_of_runs():
    """The lab has a process namespace of its own, so these are all on its nodes."""
    marks = ("stress.rank.server", "ray::Agent", "stress run", "stress.faults.guardian")
    commands = (" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
    return [command for command in commands if any(mark in command for mark in marks)]


def test_a_stopped_job_leaves_no_process_and_no_rule(lab, tmp_path):
    options = ["--no-wait", "--submission-id", "to-be-stopped"]
    submit(lab, tmp_path, *options, fault={"kind": "partition", "node": 1}, deadline_s=600)
    assert eventually(lab.rules, deadline_s=150)
    # On each node: an agent, a fork server and two ranks.
    assert len(lab.call(HERE, "in_processes_of_runs")) > 4 * lab.nodes
    lab.output("ray", "job", "stop", "to-be-stopped")
    assert eventually(lambda: not lab.call(HERE, "in_processes_of_runs"), deadline_s=30)
    assert eventually(lambda: not lab.rules())
    result = verdict(tmp_path)
    assert (result["verdict"], result["outcome"]) == ("inconclusive", "interrupted")

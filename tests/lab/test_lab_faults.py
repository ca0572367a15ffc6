"""The other faults of a lab, one after another on one connection to its cluster."""

import subprocess
import sys
from pathlib import Path

import pytest

from stress.errors import BadInput
from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from tests.lab.test_switch import eventually
from tests.running import Result, command, scenario, scenario_file

HERE = "tests.lab.test_lab_faults"
QUICK = {"step": "2s"}
CABLE = ["ip", "link", "set", "data0"]
CASES = {
    "slow": {
        "workload": {"steps": 8, "tokens_per_rank": 64},
        "faults": [{"kind": "throttle", "link": [3, 1], "one_way": True, "rate": "400kB/s"}],
    },
    "unmet": {"faults": [{"kind": "loss", "link": [0, 1], "fraction": 1e-6, "step": 5}]},
    "loss": {"faults": [{"kind": "loss", "node": 2, "fraction": 0.95}], "deadlines": QUICK},
    "flap": {"faults": [{"kind": "flap", "link": [0, 3], "down": "30s"}], "deadlines": QUICK},
    "two links": {
        "faults": [{"kind": "partition", "link": link} for link in ([0, 1], [2, 3])],
        "deadlines": QUICK,
    },
    "cable": {
        "faults": [
            {"kind": "command", "node": 2, "inject": [*CABLE, "down"], "heal": [*CABLE, "up"]}
        ],
        "deadlines": QUICK,
    },
    "elsewhere": {
        "env": {"GLOO_SOCKET_IFNAME": "control0"},
        "faults": [{"kind": "partition", "node": 1}],
    },
    "frozen": {"faults": [{"kind": "freeze_node", "node": 3, "step": 2}], "deadlines": QUICK},
}


def in_cases(out):
    results, options = {}, Options(out=out, allow_commands=True)
    with Cluster() as cluster:
        for name, changes in CASES.items():
            try:
                case = scenario(topology={"nodes": 4, "ranks_per_node": 1}, **changes)
                results[name] = run_scenario(case, options, cluster, Interrupt())
            except BadInput as error:
                results[name] = {"refused": str(error)}
    return results


@pytest.fixture(scope="module")
def results(lab4, tmp_path_factory):
    found = lab4.call(HERE, "in_cases", str(tmp_path_factory.mktemp("runs")))
    assert lab4.rules() == []
    return {name: Result(result) for name, result in found.items()}


@pytest.mark.parametrize(
    ("case", "kind", "nodes"),
    [
        ("loss", "node", [2]),
        ("flap", "link", [0, 3]),
        ("cable", "node", [2]),
        ("frozen", "node", [3]),
        ("two links", "unknown", []),
    ],
)
def test_a_stall_is_traced(results, case, kind, nodes):
    result = results[case]
    culprit = result["culprit"]
    assert (result["failure"]["kind"], culprit["kind"], culprit["nodes"]) == ("stall", kind, nodes)
    assert len(result.rows("faults", event="undone")) == len(CASES[case]["faults"])
    assert result["warnings"] == []


def test_a_throttled_link_is_slow_and_its_ranks_are_not(results):
    results["slow"].assert_clean()
    assert (results["slow"]["slow_links"], results["slow"]["stragglers"]) == ([[1, 3]], [])


def test_a_fault_that_met_no_packet_is_no_pass(results):
    result = results["unmet"]
    assert (result["verdict"], result["faults"][0]["fired"]) == ("inconclusive", False)
    assert "no packet of the run met it" in result["reason"]
    assert [row["event"] for row in result.rows("faults")] == ["armed", "undone"]


def test_a_fault_on_an_interface_that_the_ranks_do_not_use_is_refused(results):
    assert "GLOO_SOCKET_IFNAME is control0" in results["elsewhere"]["refused"]


def in_driver_killed(path):
    marks = Path(path).parent / "marks"
    run = command("run", path, "--allow-commands", "--out", marks.parent)
    driver = subprocess.Popen(run, stdout=sys.stderr)
    assert eventually(marks.exists, deadline_s=150)
    driver.kill()
    eventually(lambda: "healed" in marks.read_text(), deadline_s=60)
    return marks.read_text().split()


def test_a_command_on_another_node_is_healed_when_the_driver_is_killed(lab4, tmp_path):
    def note(word):
        return ["sh", "-c", f"echo {word} $(uname -n) >> {tmp_path / 'marks'}"]

    fault = {"kind": "command", "node": 1, "inject": note("injected"), "heal": note("healed")}
    hosts = {"hosts": ["node0", "node1"]}
    path = scenario_file(tmp_path, topology=hosts, workload={"steps": 10**6}, faults=[fault])
    assert lab4.call(HERE, "in_driver_killed", str(path)) == [
        "injected",
        "node1",
        "healed",
        "node1",
    ]

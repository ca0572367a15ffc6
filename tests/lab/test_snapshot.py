import json

from stress.lab.wiring import on_node
from tests.cli.test_snapshot import hung_job
from tests.running import epstress


def in_snapshot_of_two_nodes(out):
    with hung_job("all_reduce", "load_adapter", prefix=lambda rank: on_node(rank, [])):
        return json.loads(epstress("snapshot", "--duration=2", "--out", out, "--json").stdout)


def test_each_rank_is_seen_once_and_on_its_own_node(lab4, tmp_path):
    result = lab4.call("tests.lab.test_snapshot", "in_snapshot_of_two_nodes", str(tmp_path))
    assert {host["host"]: host["processes"] for host in result["hosts"]} == {"node0": 1, "node1": 1}
    assert result["culprits"] == [1]
    assert "on node1" in result["positions"][1]["processes"][0]

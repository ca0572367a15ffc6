"""A run's record of its hardware. The ranks are real; the hosts' /sys and /dev are test trees."""

import dataclasses

import pytest

from stress.analysis.evidence import Blame
from stress.errors import CannotStart
from stress.history.records import XidRow
from stress.kinds import CulpritKind
from stress.machine import monitor
from stress.runner import hardware
from stress.runner.document import _culprit
from stress.runner.recorder import Recorder
from stress.targets.reports import NodeInfo
from tests.running import scenario


class Hosts:
    """Stands where a fleet does, and reads one tree for each node."""

    def __init__(self, trees, monkeypatch):
        self.rows, self.lost, self.monitors = [], {}, []
        self.silence_s = dict.fromkeys(range(len(trees)), 0.0)
        common = {"version": "", "address": "", "interface": "eth0", "visible_gpus": None}
        self.infos = [NodeInfo(host=f"pod{n}", boot_id=str(n), **common) for n in self.silence_s]
        for node, tree in enumerate(trees):
            monkeypatch.setattr(monitor, "read_gpus", tree.read_gpus)
            monkeypatch.setenv("EPSTRESS_KUBERNETES_NODE", f"metal{node}")
            self.monitors.append(monitor.Monitor(tree.root))

    def call(self, method, asked, *_):
        return {node: (self.monitors[node].site, self.monitors[node].read()) for node in asked}

    def submit(self, node, function):
        return (node, object())

    def collect(self, pending, wait):
        return {pending.pop(call): self.monitors[call[0]].read() for call in list(pending)}

    def append(self, rows):
        self.rows += rows


def begun(trees, monkeypatch, **topology):
    wanted = scenario(backend="nccl", topology={"ranks_per_node": 4, **topology})
    hosts, warnings = Hosts(trees, monkeypatch), []
    record = Recorder(wanted, hosts, 0)
    watched = hardware.Hardware(wanted, record, warnings)
    watched.begin(hosts, lambda: None)
    return wanted, hosts, record, watched, warnings


def test_counters_and_xids_are_kept_at_each_moment_and_a_culprit_is_a_machine(
    make_tree, monkeypatch
):
    trees = [make_tree().server() for _ in range(2)]
    bad = trees[1]
    bad.port("mlx5_2", "hw_counters/packet_seq_err", 10)
    bad.write("dev/kmsg", "4,1,5,-;NVRM: Xid (PCI:0000:23:00): 48, old")
    wanted, hosts, record, watched, warnings = begun(trees, monkeypatch)
    record.facts[6]["gpu_uuid"] = "GPU-2"
    monkeypatch.setattr(hardware, "SAMPLE_EVERY_S", 0.0)
    bad.port("mlx5_2", "hw_counters/packet_seq_err", 15)
    watched.tick()
    watched.tick()
    bad.port("mlx5_2", "hw_counters/packet_seq_err", 40)
    with (bad.root / "dev/kmsg").open("a") as log:
        log.write("4,2,9,-;NVRM: Xid (PCI:0000:23:00): 79, GPU has fallen off the bus.\n")
    record.observations.append("a failure")
    watched.tick()
    watched.end(1.0)

    port = [row for row in hosts.rows if row.node == 1 and getattr(row, "nic", "") == "mlx5_2:1"]
    seen = [(row.moment, row.sequence_errors) for row in port]
    assert seen == [("before", 10), ("during", 15), ("failure", 40), ("after", 40)]
    xids = [(row.moment, row.host, row.code) for row in hosts.rows if isinstance(row, XidRow)]
    assert xids == [("before", "pod1", 48), ("failure", "pod1", 79)]
    assert warnings == ["pod1 reported Xid 79, a hardware fault, on 0000:23:00.0"]
    findings = watched.findings()
    gained = {"node": 1, "host": "pod1", "nic": "mlx5_2:1", "gained": {"sequence_errors": 30}}
    assert (findings["nics"], findings["xids_readable"]) == ([gained], False)
    culprit = _culprit(wanted, Blame(kind=CulpritKind.RANK, ranks=(6,), nodes=(1,)), record)
    named = [getattr(culprit, key) for key in ("hosts", "kubernetes_nodes", "gpu_uuids", "nics")]
    assert named == [["pod1"], ["metal1"], ["GPU-2"], ["mlx5_2:1"]]
    link = Blame(kind=CulpritKind.LINK, ranks=(2, 6), nodes=(0, 1))
    assert _culprit(wanted, link, record).link_kinds == ["rail"]


def in_domain(tree, domain):
    tree.gpus = [dataclasses.replace(gpu, nvlink_domain=domain) for gpu in tree.server().gpus]
    return tree


def test_nvlink_domains_come_from_the_gpus_and_a_false_one_is_refused(make_tree, monkeypatch):
    trees = [in_domain(make_tree(), domain) for domain in ("a.1", "a.1", "b.1")]
    assert begun(trees, monkeypatch, nodes=3)[2].domains == ["a.1", "a.1", "b.1"]
    assert begun(trees, monkeypatch, nodes=3, nvlink_domain=8)[2].domains == ["a.1", "a.1", "b.1"]
    with pytest.raises(CannotStart, match=r"nodes 0 and 2 in one .* in a\.1 and in b\.1"):
        begun(trees, monkeypatch, nodes=3, nvlink_domain=72)


def test_a_real_run_records_its_nics_and_the_kind_of_every_link(run):
    result = run(
        topology={"nodes": 3, "nvlink_domain": 4}, faults=[{"kind": "kill", "rank": 3, "step": 4}]
    )
    kinds = {row["src_rank"]: row["link"] for row in result.rows("traffic", dst_rank=0)}
    assert kinds == {0: "self", 1: "node", 2: "domain", 3: "domain", 4: "rail", 5: "cross_rail"}
    received = {row["moment"]: row["received_bytes"] for row in result.rows("nics", nic="lo")}
    crossing = sum(row["dispatch_bytes"] for row in result.rows("traffic") if row["link"] != "self")
    assert received["before"] + crossing <= min(received["failure"], received["after"])
    assert (result["culprit"]["ranks"], result["culprit"]["nics"]) == ([3], ["lo"])


@pytest.mark.parametrize(
    ("line", "host_pids", "raised", "ours"),
    [
        ("(PCI:0000:23:00): 31, pid=500, name=python", True, False, True),
        ("(PCI:0000:23:00): 31, pid=900, name=python", True, True, False),
        # In a container, the kernel's line has another id than the rank knows.
        ("(PCI:0000:23:00): 31, pid=900, name=python", False, True, True),
        ("(PCI:0000:23:00): 31, pid=900, name=python", False, False, False),
        ("(PCI:0000:13:00): 31, pid=900, name=python", False, True, False),
        ("(PCI:0000:23:00): 48, pid=900, name=python", True, False, True),
        ("(PCI:0000:13:00): 48, pid='<unknown>'", True, True, False),
        # A GPU that this container was not given.
        ("(PCI:0000:99:00): 48, pid='<unknown>'", False, True, False),
    ],
)
def test_an_xid_is_the_runs_only_on_its_gpu_and_of_its_process(
    make_tree, monkeypatch, line, host_pids, raised, ours
):
    tree = make_tree().server()
    tree.write("dev/kmsg", "")
    namespace = tree.root / "proc/self/ns/pid"
    namespace.parent.mkdir(parents=True)
    namespace.symlink_to("pid:[4026531836]" if host_pids else "pid:[4026532500]")
    _, hosts, record, watched, _ = begun([tree], monkeypatch, nodes=1)
    record.facts[2] |= {"gpu_uuid": "GPU-2", "pid": 500}
    record.statuses[2] = dataclasses.replace(record.statuses[2], raised=raised)
    with (tree.root / "dev/kmsg").open("a") as log:
        log.write(f"4,2,9,-;NVRM: Xid {line}\n")
    watched.end(1.0)
    findings = watched.findings()
    assert (len(findings["xids"]), len(findings["other_xids"])) == (ours, not ours)
    assert sum(isinstance(row, XidRow) for row in hosts.rows) == 1

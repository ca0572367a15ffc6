"""Records each host's NIC counters and Xids before a run, during it, at a failure and after it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from stress.analysis.transport import Meter, Observed
from stress.errors import CannotStart
from stress.history.records import NicRow, Record, XidRow
from stress.machine import monitor
from stress.machine.counters import TROUBLE, NicSample, growth
from stress.machine.monitor import Reading, Site
from stress.machine.xids import HARDWARE_XIDS, SOFTWARE_XIDS, pid_in
from stress.runner.recorder import Recorder
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

SAMPLE_EVERY_S = 5.0
_BEGIN_S = 30.0
_SILENT_S = 2.0
_MAX_FINDINGS, _MAX_XIDS = 32, 1024
# These are what a busy fabric does, and would drown the rest.
_USUAL = ("pauses", "congestion_notices")


class Hardware:
    """Nodes that share a host share its counters, so only the first of them is asked."""

    def __init__(self, scenario: Scenario, record: Recorder, warnings: list[str]) -> None:
        self._scenario = scenario
        self._record = record
        self._warnings = warnings
        self._fleet: Fleet | None = None
        # For each node, the node that reads its host.
        self._readers: list[int] = []
        self._sites: dict[int, Site] = {}
        self._first: dict[int, list[NicSample]] = {}
        self._latest: dict[int, list[NicSample]] = {}
        self._troubled: dict[int, list[tuple[int, dict[str, Any]]]] = {}
        self._ended: set[int] = set()
        self._xids: dict[tuple[int, str | None, int, int | None], XidRow] = {}
        self._warned_of: set[tuple[int, str | None, int]] = set()
        self._pending: dict[str, dict[Any, int]] = defaultdict(dict)
        self._asked_s = 0.0

    def begin(self, fleet: "Fleet", check: Callable[[], None]) -> None:
        """Before any rank starts."""
        places = [(info.boot_id, info.host, info.address) for info in fleet.infos]
        self._readers = [places.index(place) for place in places]
        asked = dict.fromkeys(self._readers, (monitor.begin,))
        answers = fleet.call("execute", asked, _BEGIN_S, check)
        self._fleet, self._asked_s = fleet, self._record.now_s()
        for node, (site, reading) in answers.items():
            self._sites[node], self._first[node] = site, reading.nics
            self._keep("before", node, reading)
        for node in sorted(asked.keys() - answers.keys()):
            self._warnings.append(
                f"the NICs and GPUs of {fleet.infos[node].host} could not be read"
            )
        self._locate_ranks()
        self._find_domains()

    def tick(self) -> None:
        """Never waits."""
        if self._fleet is None:
            return
        if self._record.observations and "failure" not in self._pending:
            self._ask("failure")
            self._locate_ranks()
        elif self._record.now_s() - self._asked_s >= SAMPLE_EVERY_S:
            self._ask("during")
            self._locate_ranks()
        self._collect()

    def end(self, timeout_s: float) -> None:
        if self._fleet is None:
            return
        self.tick()
        self._ask("after")
        self._locate_ranks()
        silence_s, end_s = self._fleet.silence_s, time.monotonic() + timeout_s
        while time.monotonic() < end_s and any(
            silence_s[node] < _SILENT_S
            for calls in self._pending.values()
            for node in calls.values()
        ):
            self._collect(wait=True)

    def observed(self) -> Observed | None:
        """None until every host has been read both before and after the run."""
        if self._fleet is None or not self._ended.issuperset(self._readers):
            return None
        meters = {}
        for node in self._ended:
            received: Counter[str] = Counter()
            for gain in growth(self._first[node], self._latest[node]):
                if "received_bytes" in gain.counters:
                    kind = "loopback" if gain.nic == "lo" else gain.kind
                    received[kind] += gain.counters["received_bytes"]
            has_rdma = any(sample.kind == "rdma" for sample in self._first[node])
            domain = self._sites[node].nvlink_domain
            meters[node] = Meter(self._fleet.infos[node].host, domain, has_rdma, dict(received))
        dispatched_bytes = self._record.traffic.dispatched_bytes
        return Observed([meters[node] for node in self._readers], dispatched_bytes)

    def placement(self) -> list[dict[str, Any]]:
        return [
            {
                "node": node,
                "host": info.host,
                "kubernetes_node": getattr(self._site(node), "kubernetes_node", None),
                "address": info.address,
                "interface": info.interface,
                "nvlink_domain": self._record.domains[node],
            }
            for node, info in enumerate(self._fleet.infos if self._fleet else ())
        ]

    def findings(self) -> dict[str, Any]:
        """The run's Xids, the hosts' other ones, and the NICs whose trouble counters rose most."""
        troubled = (one for node in self._first for one in self._troubled[node])
        nics = [nic for _, nic in sorted(troubled, key=lambda one: -one[0])]
        keys = ("time_s", "node", "host", "code", "gpu_uuid", "pci")
        xids: dict[bool, dict[object, dict[str, Any]]] = {True: {}, False: {}}
        for row in self._xids.values():
            shown = {key: getattr(row, key) for key in keys}
            xids[self._is_ours(row)].setdefault((row.node, row.pci, row.code), shown)
        sources = [self._site(node) for node in range(len(self._readers))]
        return {
            "xids_readable": bool(sources) and all(site and site.xid_sources for site in sources),
            "xids": list(xids[True].values())[:_MAX_FINDINGS],
            "other_xids": list(xids[False].values())[:_MAX_FINDINGS],
            "nics": nics[:_MAX_FINDINGS],
        }

    def _site(self, node: int) -> Site | None:
        return self._sites.get(self._readers[node])

    def _where(self, node: int) -> dict[str, Any]:
        assert self._fleet is not None
        return {"node": node, "host": self._fleet.infos[node].host}

    def _ask(self, moment: str) -> None:
        assert self._fleet is not None
        self._asked_s, pending = self._record.now_s(), self._pending[moment]
        for node in self._sites.keys() - {*pending.values(), *self._fleet.lost}:
            pending[self._fleet.submit(node, monitor.read)] = node

    def _collect(self, wait: bool = False) -> None:
        assert self._fleet is not None
        for moment, pending in self._pending.items():
            for node, reading in self._fleet.collect(pending, wait and bool(pending)).items():
                self._keep(moment, node, reading)

    def _keep(self, moment: str, node: int, reading: Reading) -> None:
        now_s, where = self._record.now_s(), {**self._where(node), "moment": moment}
        routine, earlier = moment == "during", self._latest.get(node, [])
        rows: list[Record] = [
            NicRow(
                **where,
                time_s=now_s,
                nic=sample.nic,
                kind=sample.kind,
                raw={} if routine else sample.raw,
                **dict[str, Any](sample.counters),
            )
            for sample in reading.nics
            if not (routine and sample in earlier)
        ]
        if node not in self._ended:
            self._latest[node] = reading.nics
            self._troubled[node] = list(self._troubles(node))
        if moment == "after":
            self._ended.add(node)
        for xid in reading.xids:
            row = XidRow(**where, **{**vars(xid), "time_s": now_s + xid.time_s})
            rows.append(row)
            if moment != "before":
                self._note(row)
        self._record.append(rows)

    def _troubles(self, node: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each NIC whose trouble counters have risen, after the weight of that."""
        for gain in growth(self._first[node], self._latest[node]):
            if gained := {name: n for name in TROUBLE if (n := gain.counters.get(name))}:
                weight = sum(count for name, count in gained.items() if name not in _USUAL)
                yield weight, {**self._where(node), "nic": gain.nic, "gained": gained}

    def _note(self, row: XidRow) -> None:
        if len(self._xids) < _MAX_XIDS:
            self._xids.setdefault((row.node, row.pci, row.code, pid_in(row.message)), row)
        fault, warned = (row.node, row.pci, row.code), self._warned_of
        if row.code in HARDWARE_XIDS and fault not in warned and len(warned) < _MAX_FINDINGS:
            warned.add(fault)
            gpu = row.gpu_uuid or row.pci
            self._warnings.append(f"{row.host} reported Xid {row.code}, a hardware fault, on {gpu}")

    def _is_ours(self, row: XidRow) -> bool:
        """A broken GPU concerns every rank on it. A program's Xid concerns that program alone."""
        record, site = self._record, self._sites[row.node]
        uuid = row.gpu_uuid or site.gpu_uuids.get(row.pci)
        # With no word of which GPU is at which address, it may be any of the host's.
        is_unplaced = uuid is None and (row.pci is None or not site.gpu_uuids)
        ranks = [
            rank
            for node, reader in enumerate(self._readers)
            if reader == row.node
            for rank in self._scenario.topology.ranks_of(node)
            if (used := record.facts[rank].get("gpu_uuid")) and (is_unplaced or used == uuid)
        ]
        if row.code not in SOFTWARE_XIDS:
            return bool(ranks)
        pid = pid_in(row.message)
        if pid is not None and any(record.facts[rank].get("pid") == pid for rank in ranks):
            return True
        if pid is not None and site.has_host_pids:
            return False
        # Such an Xid ends the CUDA context of its process, so a rank that goes on had none.
        return any(s.raised or s.exit_code is not None for s in (record.statuses[r] for r in ranks))

    def _locate_ranks(self) -> None:
        """A rank's NIC is known only once the rank has said which GPU it has."""
        assert self._fleet is not None
        for rank, facts in enumerate(self._record.facts):
            node = self._scenario.topology.node_of(rank)
            info, site = self._fleet.infos[node], self._site(node)
            facts |= {"host": info.host, "nic": info.interface}
            if site is not None:
                facts["kubernetes_node"] = site.kubernetes_node
                facts["nic"] = site.gpu_nics.get(facts.get("gpu_uuid", ""), info.interface)

    def _find_domains(self) -> None:
        """A declared NVLink domain must be a real one, wherever GPUs are used and NVML answers."""
        topology = self._scenario.topology
        sites = [self._site(node) for node in range(topology.nodes)]
        if self._scenario.backend_info.needs_gpu is False or not all(sites):
            return
        real = [
            (site and site.nvlink_domain) or f"{self._where(reader)['host']} alone"
            for site, reader in zip(sites, self._readers, strict=True)
        ]
        declared = topology.domains
        for node, domain in enumerate(declared):
            if real[first := declared.index(domain)] != real[node]:
                raise CannotStart(
                    f"topology.nvlink_domain puts nodes {first} and {node} in one NVLink domain, "
                    f"but their GPUs are in {real[first]} and in {real[node]}. "
                    "Choose the hosts with topology.hosts or topology.labels."
                )
        if any(site and site.nvlink_domain for site in sites):
            self._record.domains = real

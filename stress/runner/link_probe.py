"""Asks the agents for their ranks' counters, and has them probe the paths that the ranks used."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stress.analysis.evidence import NetworkPath
from stress.analysis.links import Pair, bad_paths, telling_probes
from stress.analysis.rdma_paths import RdmaSurvey
from stress.errors import CannotStart
from stress.machine.probe import BUDGET_S, Connections, probe_all
from stress.markers.status import RankCounters
from stress.runner.rdma_probe import ProbePlan, library_of, probe_rdma
from stress.runner.recorder import Recorder
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

# All the calls together stay within the lease of the agents, which are not polled meanwhile.
_CALL_S = 3.0
_MORE_PROBES = 2
# Enough for the rails of about 32 nodes, and less than DeepEP V1 takes to time out.
RDMA_BUDGET_S = 60.0


class LinkProbe:
    def __init__(
        self, scenario: Scenario, fleet: "Fleet", record: Recorder, on_tick: Callable[[], None]
    ) -> None:
        self._scenario = scenario
        self._fleet = fleet
        self._record = record
        self._on_tick = on_tick
        self._ports: dict[str, int] = {}
        # Whether one did not answer in time, so that what was gathered has a hole.
        self.missed_an_agent = False

    def accounts(self) -> dict[int, RankCounters]:
        answers = self._call("evidence", dict.fromkeys(self._fleet.nodes, ()))
        return {rank: account for answer in answers.values() for rank, account in answer.items()}

    def paths(self, needed: Mapping[Pair, float]) -> tuple[NetworkPath, ...]:
        """Empty if the rows do not cross a network over TCP, since a probe would then mislead."""
        defaults = {node: info.address for node, info in enumerate(self._fleet.infos)}
        if len(set(defaults.values())) < max(2, len(defaults)) or not self._is_on_tcp():
            return ()
        answers = self._call("answer_probes", {node: [at] for node, at in defaults.items()})
        if len(answers) < len(defaults):
            return ()
        for _, ports in answers.values():
            self._ports |= ports
        paths = self._probe(paths_in_use({n: used for n, (used, _) in answers.items()}, defaults))
        for _ in range(_MORE_PROBES):
            if self.missed_an_agent or not (doubted := _doubted(paths, needed)):
                break
            again = self._probe([path for path in paths if path in doubted])
            paths = [path for path in paths if path not in doubted] + again
        return tuple(sorted(paths, key=lambda path: (path.source, path.target, path.addresses)))

    def rdma(self, renew_leases: Callable[[], object]) -> RdmaSurvey | None:
        """None if the rows do not cross a network over RDMA. No one call outlasts a lease."""
        from stress.launch.addresses import data_network

        scenario, backend, fleet = self._scenario, self._scenario.backend_info, self._fleet
        on_rdma = backend.uses_rdma or (backend.uses_nccl_collectives and not self._is_on_tcp())
        apart = len({info.address for info in fleet.infos}) == len(fleet.infos)
        if not (on_rdma and apart and len(set(self._record.domains)) > 1):
            return None

        def call(
            function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], timeout_s: float
        ) -> dict[int, Any]:
            renew_leases()
            asked = {node: (function, *values) for node, values in arguments.items()}
            return self._call("execute", asked, timeout_s - _CALL_S)

        # Ray's own network is known to work, which the ranks' is not.
        rays = call(data_network, dict.fromkeys(fleet.nodes, ()), _CALL_S)
        gpus, topology = self._record.gpus, scenario.topology
        size = topology.ranks_per_node
        plan = ProbePlan(
            addresses=[rays[n][0] if n in rays else fleet.infos[n].address for n in fleet.nodes],
            budget_s=RDMA_BUDGET_S,
            library=library_of(backend),
            env=dict(scenario.env),
            gpu_uuids={
                n: [gpus[r] for r in topology.ranks_of(n) if r in gpus] for n in fleet.nodes
            },
            # NCCL's collectives can forward over NVLink, so they need not leave their rails.
            across_rails=backend.uses_rdma
            and any(p % size for p in backend.rdma_peers(scenario, 0)),
            domains=self._record.domains,
        )
        return probe_rdma(plan, call)

    def _is_on_tcp(self) -> bool:
        if not self._scenario.backend_info.uses_nccl_collectives:
            return self._scenario.backend_info.uses_tcp
        # NCCL uses sockets if it is told to, or finds no library or plug-in for RDMA.
        return all(
            facts.get("env", {}).get("NCCL_IB_DISABLE") == "1"
            or facts.get("env", {}).get("NCCL_NET", "").lower() == "socket"
            or not any(
                name in library
                for library in facts.get("libraries", ["libibverbs"])
                for name in ("libibverbs", "libfabric", "libnccl-net")
            )
            for facts in self._record.facts
        )

    def _probe(self, paths: Sequence[NetworkPath]) -> list[NetworkPath]:
        by_node: defaultdict[int, list[NetworkPath]] = defaultdict(list)
        nodes = len(self._fleet.nodes)
        # Each node starts with the next one, so that they do not all begin at the same responder.
        for path in sorted(paths, key=lambda path: (path.target - path.source - 1) % nodes):
            if path.addresses[1] in self._ports:
                by_node[path.source].append(path)
        asked = {
            node: (probe_all, [(a, (b, self._ports[b])) for a, b in (p.addresses for p in own)])
            for node, own in by_node.items()
        }
        probes = {
            path: (probe,)
            for node, answer in self._call("execute", asked, BUDGET_S).items()
            for path, probe in zip(by_node[node], answer, strict=True)
        }
        return [dataclasses.replace(p, probes=p.probes + probes.get(p, ())) for p in paths]

    def _call(
        self, method: str, arguments: Mapping[int, Sequence[Any]], extra_s: float = 0.0
    ) -> dict[int, Any]:
        try:
            answers = self._fleet.call(method, arguments, _CALL_S + extra_s, self._on_tick)
        except CannotStart:
            # A node that has run out of sockets gives no evidence. The run's own result stands.
            return {}
        self.missed_an_agent |= len(answers) < len(arguments)
        return answers


def _doubted(paths: Sequence[NetworkPath], needed: Mapping[Pair, float]) -> set[NetworkPath]:
    """Silence is the kernel's word. Slowness or no rate at all may be the other probes' doing."""
    slow_once = {
        path
        for path in bad_paths(paths, needed)
        if len(probes := telling_probes(path)) == 1 and probes[0].reachable
    }
    return slow_once | {path for path in paths if not telling_probes(path)}


def paths_in_use(
    connections: Mapping[int, Connections], defaults: Mapping[int, str]
) -> list[NetworkPath]:
    """Each pair of addresses that ranks are connected by: with several NICs, one for each rail."""
    addresses = {(node, local) for node, used in connections.items() for local, _ in used}
    addresses |= set(defaults.items())
    holders = Counter(address for _, address in addresses)
    node_at = {address: node for node, address in addresses if holders[address] == 1}
    paths = [
        NetworkPath(
            source=node, target=node_at[remote], addresses=(local, remote), unanswered=unanswered
        )
        for node, used in connections.items()
        for (local, remote), unanswered in used.items()
        if node_at.get(remote, node) != node and local in node_at
    ]
    # Ranks may not have connected yet. Two nodes also probe themselves, for a rate to go by.
    wanted = itertools.product(defaults, repeat=2)
    known = {(path.source, path.target) for path in paths}
    return paths + [
        NetworkPath(source=a, target=b, addresses=(defaults[a], defaults[b]))
        for a, b in wanted
        if (a, b) not in known and (a != b or len(defaults) == 2)
    ]

"""One agent for each host, lent to runs that go on side by side on different hosts."""

from collections.abc import Callable, Sequence

from stress.launch.cluster import Cluster
from stress.launch.fleet import Fleet
from stress.launch.placement import Placement, place
from stress.scenario.schema import Scenario


class Pool:
    """An agent keeps its fork server, so only a host's first run waits for torch to load."""

    def __init__(self) -> None:
        self._placements: dict[str, Placement] = {}

    def is_warm(self, hosts: Sequence[str]) -> bool:
        return all(host in self._placements for host in hosts)

    def fleet_for(self, scenario: Scenario, check: Callable[[], None]) -> Fleet:
        topology = scenario.topology
        hosts = topology.hosts or []
        for host in hosts:
            if host not in self._placements:
                alone = topology.model_copy(update={"nodes": 1, "hosts": [host]})
                one_node = scenario.model_copy(update={"topology": alone})
                self._placements[host] = place(one_node, embedded=False, check=check)
        return Fleet(Placement([self._placements[host].agents[0] for host in hosts]), None)

    def release(self, hosts: Sequence[str] | None = None) -> None:
        for host in list(self._placements) if hosts is None else hosts:
            if host in self._placements:
                self._placements.pop(host).release()


class BorrowedCluster(Cluster):
    """The cluster of one run, on the hosts that its scenario names. Ray is connected already."""

    def __init__(self, pool: Pool, address: str | None) -> None:
        super().__init__(address)
        self._pool = pool
        self._hosts: Sequence[str] = ()

    def fleet_for(self, scenario: Scenario, check: Callable[[], None]) -> Fleet:
        self._hosts = scenario.topology.hosts or ()
        self._fleet = self._pool.fleet_for(scenario, check)
        return self._fleet

    def close(self) -> None:
        if self._fleet is None or not self._fleet.reusable:
            self._pool.release(self._hosts)
        self._fleet = None

"""Brings a server up on the agents' nodes, or takes over the one that the last run kept."""

import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stress.analysis.server.canaries import Reference
from stress.analysis.server_evidence import AuditedCall
from stress.errors import CannotStart
from stress.launch.cluster import Cluster
from stress.runner.recorder import Recorder
from stress.runner.server.layout import Layout
from stress.runner.server.nodes import ServerNodes, ended_with
from stress.scenario.schema import Scenario
from stress.scenario.server import Server
from stress.targets.server_reports import ServerJob

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

_DEFAULT_PORTS = {"vllm": 8000, "sglang": 30000}
_ASK_EVERY_S, _CALL_S = 0.5, 10.0


@dataclass
class KnownServer:
    """What a run has learnt of a server, which the next run need not find out again."""

    # The keys that must stay the same for it to be the same server.
    settings: object
    url: str | None = None
    layout: Layout | None = None
    reference: Reference | None = None
    markers_are_level: bool = False
    # Each audit before the load, by rank.
    audits: list[list[tuple[AuditedCall, ...]]] = field(default_factory=list)


def start_server(
    scenario: Scenario, fleet: "Fleet", origin_ns: int, check: Callable[[], None]
) -> KnownServer:
    from stress.targets.server.target import ServerNode

    server = scenario.server
    assert server is not None
    settings = (server.engine, server.command, server.port, server.plugin, scenario.env)
    kept, fleet.kept = fleet.kept, None
    if not (isinstance(kept, KnownServer) and kept.settings == settings):
        fleet.call("close", dict.fromkeys(fleet.nodes, ()), scenario.deadlines.placement, check)
        kept = KnownServer(settings)
    fleet.prepare(scenario, ServerNode, check)
    jobs = [
        ServerJob(
            command=server.command_of(node),
            plugin=server.plugin,
            variables={
                "EPSTRESS_NODE": str(node),
                "EPSTRESS_NODES": str(len(fleet.infos)),
                "EPSTRESS_ADDRESS": info.address,
                "EPSTRESS_HEAD_ADDRESS": fleet.infos[0].address,
            },
        )
        for node, info in enumerate(fleet.infos)
    ]
    fleet.begin(scenario, jobs, origin_ns, check)
    return kept


def find_server(server: Server, cluster: Cluster, remember: bool) -> KnownServer:
    """A campaign keeps its first reference, or a lasting fault would become the next one."""
    assert server.url is not None
    known = cluster.found_servers.get(server.url)
    if not (isinstance(known, KnownServer) and known.settings == server.dp_size):
        known = KnownServer(server.dp_size, server.url)
    if remember:
        cluster.found_servers[server.url] = known
    return known


class Startup:
    """Waits for a server that has not answered yet. What goes wrong raises `CannotStart`."""

    def __init__(self, scenario: Scenario, record: Recorder, nodes: ServerNodes | None) -> None:
        self._record, self._nodes = record, nodes
        self._limit_s = scenario.deadlines.startup
        self._end_s = record.now_s() + self._limit_s

    def find_url(self, server: Server) -> str:
        assert self._nodes is not None
        fleet, asked_s = self._nodes.fleet, 0.0
        question = ("find_listener", server.port, _DEFAULT_PORTS[server.engine])
        while True:
            self._nodes.poll()
            self.check("no process of it listens on its port (see server.port)")
            if self._record.now_s() - asked_s >= _ASK_EVERY_S:
                asked_s = self._record.now_s()
                if listener := fleet.call("ask", {0: question}, _CALL_S).get(0):
                    return _url_of(fleet, *listener)

    def check(self, problem: str) -> None:
        nodes = self._nodes
        for node, why in nodes.fleet.lost.items() if nodes else ():
            raise CannotStart(f"the agent of node {node} died while the server started: {why}")
        for node, code in enumerate(nodes.exit_codes if nodes else ()):
            if nodes is not None and code is not None:
                said = nodes.first_error(node)
                raise CannotStart(f"the server on node {node} {ended_with(code)} at start: {said}")
        if self._record.now_s() > self._end_s:
            said = f". It last said: {nodes.first_error(0)}" if nodes else ""
            raise CannotStart(
                f"the server was not ready in {self._limit_s:g} s (deadlines.startup): "
                f"{problem}{said}"
            )


def _url_of(fleet: "Fleet", host: str, port: int) -> str:
    """The load takes Ray's own network, so that a fault on the ranks' links does not cut it off."""
    from stress.launch.addresses import data_network
    from stress.launch.remote_fault import process_location

    address = ipaddress.ip_address(host)
    there = fleet.call("execute", {0: [process_location]}, _CALL_S).get(0)
    is_here = there is not None and there.surroundings == process_location().surroundings
    if address.is_unspecified and is_here:
        host = "127.0.0.1" if address.version == 4 else "::1"
    elif address.is_unspecified:
        host = fleet.call("execute", {0: [data_network]}, _CALL_S).get(0, [host])[0]
    elif address.is_loopback and not is_here:
        raise CannotStart(
            f"the server listens on {host} of {fleet.infos[0].host}, and the load comes from "
            f"{socket.gethostname()}. Add --host 0.0.0.0 to its command"
        )
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

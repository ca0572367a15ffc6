"""Chooses what applies each cluster fault, and refuses those that could not act."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from stress.errors import BadInput, CannotStart
from stress.faults.guardian import Guard, News, Order
from stress.faults.network import Lease, Request, lab_node, network_request
from stress.lab.nodes import HEAD
from stress.lab.wiring import DATA_INTERFACE
from stress.runner.soft_nic import NicFault, SoftNic
from stress.scenario.cluster_faults import (
    AnyNetworkFault,
    ClusterFault,
    Command,
    FreezeNode,
    KillNode,
)
from stress.scenario.schema import Scenario
from stress.softnic.rules import SoftFault

if TYPE_CHECKING:
    from stress.launch.deputy import Whereabouts
    from stress.launch.fleet import Fleet

# Shorter than the lease of the agents, which are not polled meanwhile.
_ASK_S = 15.0
_RDMA_DEVICES = Path("/sys/class/infiniband")


class Holder(Protocol):
    def start(self) -> None: ...

    def news(self) -> list[News]: ...

    def end(self) -> None: ...


class LabHolder:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._lease: Lease | None = None
        self._packets: int | None = None
        self._news: list[News] = []

    def start(self) -> None:
        try:
            self._lease = Lease(self._request)
            self._news.append(News("fired"))
        except CannotStart as error:
            self._news += [News("failed", str(error)), News("undone")]

    def news(self) -> list[News]:
        self._ask(end=False)
        news, self._news = self._news, []
        return news

    def count_packets(self) -> None:
        if self._lease is not None and self._packets is None:
            try:
                self._packets = self._lease.count()
            except (OSError, CannotStart) as error:
                self._news.append(News("stuck", str(error)))
                self._lease = None

    def end(self) -> None:
        self._ask(end=True)

    def _ask(self, end: bool) -> None:
        lease = self._lease
        if lease is None:
            return
        try:
            if end:
                lease.end()
            if not lease.ended():
                return
            if 0 in (self._packets, lease.packets):
                self._news.append(News("failed", "no packet of the run met it"))
            self._news.append(News("undone"))
        except (OSError, CannotStart) as error:
            self._news.append(News("stuck", str(error)))
        self._lease = None


def refuse_faults(scenario: Scenario, allow_commands: bool, embedded: bool) -> None:
    """Raises `BadInput` for what is known not to work before anything has started."""
    for index, fault in enumerate(scenario.faults):
        why = None
        if isinstance(fault, Command) and not allow_commands:
            why = "runs the commands that the scenario names. Read them, then pass --allow-commands"
        elif isinstance(fault, AnyNetworkFault) and not scenario.topology.has_soft_nic:
            why = _why_not_on_the_switch(scenario, embedded)
        if why:
            raise BadInput(f"faults[{index}]: {fault.kind} {why}.")


def _why_not_on_the_switch(scenario: Scenario, embedded: bool) -> str | None:
    if lab_node() is None:
        return (
            "changes the network, so it runs only inside `epstress lab`. "
            "On a real fabric, use kind: command"
        )
    if embedded or scenario.topology.colocate:
        how = "embedded Ray" if embedded else "topology.colocate"
        return f"acts between the lab's nodes, and {how} puts all ranks on one"
    if scenario.backend not in ("gloo", "nccl"):
        return f"acts on TCP, and it is not known what {scenario.backend} sends over"
    env = {**os.environ, **scenario.env}
    variable = f"{scenario.backend.upper()}_SOCKET_IFNAME"
    if env.get(variable, DATA_INTERFACE).lstrip("=") != DATA_INTERFACE:
        return f"acts on {DATA_INTERFACE}, and {variable} is {env[variable]}"
    on_sockets = env.get("NCCL_IB_DISABLE") == "1" or env.get("NCCL_NET", "").lower() == "socket"
    if scenario.backend == "nccl" and not on_sockets and any(_RDMA_DEVICES.glob("*")):
        return "acts on TCP, and NCCL would use this host's RDMA devices. Set NCCL_IB_DISABLE: 1"
    return None


def holders_for(
    scenario: Scenario, fleet: "Fleet", nic: SoftNic | None, allow_commands: bool
) -> dict[int, Holder]:
    """By the index of each cluster fault. Nothing is applied yet."""
    from stress.launch.deputy import whereabouts

    faults = {at: f for at, f in enumerate(scenario.faults) if isinstance(f, ClusterFault)}
    if not faults:
        return {}
    refuse_faults(scenario, allow_commands, embedded=False)
    agents = fleet.call_all("execute", whereabouts, timeout_s=_ASK_S)
    for node in set(fleet.nodes) - agents.keys():
        raise CannotStart(f"the agent of node {node} stopped answering")
    driver = whereabouts()
    return {
        at: NicFault(nic, at)
        if nic is not None and isinstance(fault, SoftFault)
        else _holder(scenario, fault, fleet, agents, driver)
        for at, fault in faults.items()
    }


def _holder(
    scenario: Scenario,
    fault: ClusterFault,
    fleet: "Fleet",
    agents: Mapping[int, "Whereabouts"],
    driver: "Whereabouts",
) -> Holder:
    from stress.launch.deputy import Deputy

    lab_nodes = [agents[node].lab_node for node in fleet.nodes]
    if isinstance(fault, AnyNetworkFault):
        apart = [node for node in dict.fromkeys(lab_nodes) if node is not None]
        if apart != lab_nodes or any(info.interface != DATA_INTERFACE for info in fleet.infos):
            raise CannotStart(
                f"{fault.kind} needs a lab node for each node, sending on {DATA_INTERFACE}"
            )
        return LabHolder(network_request(fault, apart))
    assert isinstance(fault, Command | KillNode | FreezeNode)
    where = driver if fault.node is None else agents[fault.node]
    duration_s = None if isinstance(fault, KillNode) else fault.duration
    if isinstance(fault, Command):
        order = Order(
            kind=fault.kind,
            duration_s=duration_s,
            inject=tuple(fault.inject),
            heal=tuple(fault.heal),
            timeout_s=fault.timeout,
        )
    elif (
        # The whole lab node goes only if neither Ray's head, the driver nor another node is on it.
        where.lab_node is not None
        and where.lab_node not in (HEAD, driver.lab_node)
        and lab_nodes.count(where.lab_node) == 1
    ):
        return LabHolder(Request(fault.kind, node=where.lab_node, duration_s=duration_s))
    else:
        order = Order(
            kind=fault.kind,
            duration_s=duration_s,
            agent_pid=where.pid,
            agent_start_ticks=where.start_ticks,
        )
    if where.surroundings == driver.surroundings:
        return Guard(order)
    return Deputy(order, where.ray_node, scenario.deadlines.placement)

"""Chooses what applies each cluster fault, and refuses those that could not act."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from stress.errors import BadInput, CannotStart
from stress.faults.actions.lab import LabLease, LabRequest, lab_node
from stress.faults.actions.process import FaultProcess, FaultUpdate
from stress.faults.cluster_fault import ClusterFault, cluster_faults
from stress.lab.nodes import HEAD
from stress.lab.wiring import DATA_INTERFACE
from stress.runner.soft_nic import SoftNic, SoftNicFault
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet
    from stress.launch.remote_fault import ProcessLocation

# Shorter than the lease of the agents, which are not polled meanwhile.
_ASK_S = 15.0
_RDMA_DEVICES = Path("/sys/class/infiniband")


class ActiveFault(Protocol):
    """One cluster fault from its start to its end. No method waits for the fault to act."""

    def start(self) -> None: ...

    def updates(self) -> list[FaultUpdate]: ...

    def end(self) -> None: ...


class LabFault:
    """The `ActiveFault` that a lab applies."""

    def __init__(self, request: LabRequest) -> None:
        self._request = request
        self._lease: LabLease | None = None
        self._packets: int | None = None
        self._updates: list[FaultUpdate] = []

    def start(self) -> None:
        try:
            self._lease = LabLease(self._request)
            self._updates.append(FaultUpdate("fired"))
        except CannotStart as error:
            self._updates += [FaultUpdate("failed", str(error)), FaultUpdate("undone")]

    def updates(self) -> list[FaultUpdate]:
        self._ask(end=False)
        updates, self._updates = self._updates, []
        return updates

    def count_packets(self) -> None:
        if self._lease is not None and self._packets is None:
            try:
                self._packets = self._lease.count()
            except (OSError, CannotStart) as error:
                self._updates.append(FaultUpdate("stuck", str(error)))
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
                self._updates.append(FaultUpdate("failed", "no packet of the run met it"))
            self._updates.append(FaultUpdate("undone"))
        except (OSError, CannotStart) as error:
            self._updates.append(FaultUpdate("stuck", str(error)))
        self._lease = None


def refuse_faults(scenario: Scenario, allow_commands: bool, embedded: bool) -> None:
    """Raises `BadInput` for what is known not to work before anything has started."""
    if scenario.server is not None and scenario.server.command and not allow_commands:
        raise BadInput(
            "server.command would be run by a shell. Read it, then pass --allow-commands."
        )
    for index, fault in cluster_faults(scenario.faults).items():
        why = None
        if fault.runs_commands and not allow_commands:
            why = "runs the commands that the scenario names. Read them, then pass --allow-commands"
        elif fault.acts_on_links and not scenario.topology.has_soft_nic:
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
    spec = scenario.backend_info
    if not (spec.uses_tcp or spec.uses_nccl_collectives):
        return f"acts on TCP, and it is not known what {scenario.backend} sends over"
    env = {**os.environ, **scenario.env}
    variable = spec.interface_variable
    if env.get(variable, DATA_INTERFACE).lstrip("=") != DATA_INTERFACE:
        return f"acts on {DATA_INTERFACE}, and {variable} is {env[variable]}"
    on_sockets = env.get("NCCL_IB_DISABLE") == "1" or env.get("NCCL_NET", "").lower() == "socket"
    if spec.uses_nccl_collectives and not on_sockets and any(_RDMA_DEVICES.glob("*")):
        return "acts on TCP, and NCCL would use this host's RDMA devices. Set NCCL_IB_DISABLE: 1"
    return None


def active_faults(
    scenario: Scenario, fleet: "Fleet", nic: SoftNic | None, allow_commands: bool
) -> dict[int, ActiveFault]:
    """What will apply each cluster fault, by the fault's index. Nothing is applied yet."""
    from stress.launch.remote_fault import process_location

    faults = cluster_faults(scenario.faults)
    if not faults:
        return {}
    refuse_faults(scenario, allow_commands, embedded=False)
    agents = fleet.call_all("execute", process_location, timeout_s=_ASK_S)
    for node in set(fleet.nodes) - agents.keys():
        raise CannotStart(f"the agent of node {node} stopped answering")
    driver = process_location()
    return {
        at: SoftNicFault(nic, at)
        if nic is not None and fault.soft_nic_order(scenario.topology) is not None
        else _active_fault(scenario, fault, fleet, agents, driver)
        for at, fault in faults.items()
    }


def _active_fault(
    scenario: Scenario,
    fault: ClusterFault,
    fleet: "Fleet",
    agents: Mapping[int, "ProcessLocation"],
    driver: "ProcessLocation",
) -> ActiveFault:
    from stress.launch.remote_fault import RemoteFault

    lab_nodes = [agents[node].lab_node for node in fleet.nodes]
    if fault.acts_on_links:
        apart = [node for node in dict.fromkeys(lab_nodes) if node is not None]
        if apart != lab_nodes or any(info.interface != DATA_INTERFACE for info in fleet.infos):
            raise CannotStart(
                f"{fault.kind} needs a lab node for each node, sending on {DATA_INTERFACE}"
            )
        if request := fault.lab_request(dict(enumerate(apart))):
            return LabFault(request)
    node = next(iter(fault.nodes(scenario.topology)), None)
    where = driver if node is None else agents[node]
    if (
        node is not None
        # The whole lab node goes only if neither Ray's head, the driver nor another node is on it.
        and where.lab_node is not None
        and where.lab_node not in (HEAD, driver.lab_node)
        and lab_nodes.count(where.lab_node) == 1
        and (request := fault.lab_request({node: where.lab_node}))
    ):
        return LabFault(request)
    if (order := fault.process_order()) is None:
        raise CannotStart(f"{fault.kind} has no way to act on this cluster")
    order = dataclasses.replace(order, agent_pid=where.pid, agent_start_ticks=where.start_ticks)
    if where.surroundings == driver.surroundings:
        return FaultProcess(order)
    return RemoteFault(order, where.ray_node, scenario.deadlines.placement)

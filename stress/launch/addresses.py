"""The address and interface on which a node's ranks reach the other nodes."""

import ipaddress
import os
import socket

import ray

from stress.errors import CannotStart
from stress.machine.nics import interface_address
from stress.scenario.schema import Scenario

VARIABLE = "EPSTRESS_DATA_INTERFACE"


def data_network() -> tuple[str, str | None]:
    """The one that Ray uses."""
    address = str(ray.util.get_node_ip_address())
    return address, next(
        (name for name, own in interface_addresses().items() if own == address), None
    )


def data_network_for(scenario: Scenario) -> tuple[str, str | None]:
    """The library's own setting comes first, since it is never overwritten."""
    declared = scenario.topology.data_interface
    wanted = declared or os.environ.get(VARIABLE)
    chosen = _find(wanted) if wanted else data_network()
    variable = scenario.backend_info.interface_variable
    setting = {**os.environ, **scenario.env}.get(variable)
    allowed = _allowed_by(variable, setting) if setting else {}
    if not allowed or chosen[1] in allowed:
        return chosen
    if declared:
        raise CannotStart(
            f"topology.data_interface is {declared}, but {variable}={setting} would send the "
            "ranks' traffic another way. Change one of them."
        )
    name = next(iter(allowed))
    return allowed[name], name


def interface_addresses() -> dict[str, str]:
    found = {name: interface_address(name) for _, name in socket.if_nameindex()}
    return {name: address for name, address in found.items() if address}


def _find(wanted: str) -> tuple[str, str]:
    """`wanted` is a name, or a subnet for clusters whose hosts name their interfaces apart."""
    addresses = interface_addresses()
    try:
        subnet = ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        subnet = None
    for name, address in addresses.items():
        if name == wanted or (subnet is not None and ipaddress.ip_address(address) in subnet):
            return address, name
    there = ", ".join(f"{name} ({address})" for name, address in addresses.items())
    raise CannotStart(
        f"{socket.gethostname()} has no data interface {wanted} with an IPv4 address. "
        f"It has: {there}"
    )


def _allowed_by(variable: str, setting: str) -> dict[str, str]:
    """Gloo lists names. NCCL lists prefixes, after `=` names, and after `^` what to avoid."""
    words = tuple(filter(None, setting.lstrip("^=").split(",")))
    exact = variable.startswith("GLOO") or setting.lstrip("^").startswith("=")
    avoid = setting.startswith("^")
    return {
        name: address
        for name, address in interface_addresses().items()
        if (name in words if exact else name.startswith(words)) != avoid
        and not (avoid and name == "lo")
    }

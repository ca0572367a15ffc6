"""The address and interface on which a node's ranks reach the other nodes."""

import fcntl
import os
import socket
import struct

import ray

from stress.errors import CannotStart

_SIOCGIFADDR = 0x8915


def data_network() -> tuple[str, str | None]:
    """`EPSTRESS_DATA_INTERFACE` if it is set, and otherwise the one that Ray uses."""
    chosen = os.environ.get("EPSTRESS_DATA_INTERFACE")
    if chosen:
        address = _address_of(chosen)
        if address is None:
            raise CannotStart(f"the data interface {chosen} has no IPv4 address on this host")
        return address, chosen
    address = str(ray.util.get_node_ip_address())
    names = (name for _, name in socket.if_nameindex() if _address_of(name) == address)
    return address, next(names, None)


def _address_of(interface: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        try:
            answer = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        except OSError:
            return None
    return socket.inet_ntoa(answer[20:24])

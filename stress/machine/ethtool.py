"""A driver's own statistics, as `ethtool -S` shows them. Pause frames are counted nowhere else."""

import ctypes
import fcntl
import socket
import struct

_SIOCETHTOOL = 0x8946
_GET_STRINGS, _GET_STATS, _GET_SET_INFO = 0x1B, 0x1D, 0x37
_STATS_SET = 1
_NAME_BYTES = 32
# The kernel writes as many entries as it has when asked, whatever the buffer holds, and their
# number follows the queue count. So the buffers leave room for it to grow between two calls.
_MAX_ENTRIES = 1 << 16


def statistics(interface: str) -> dict[str, int]:
    """Empty if the driver has none. Needs no privilege."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            info = _ask(handle, interface, struct.pack("IIQ", _GET_SET_INFO, 0, 1 << _STATS_SET), 4)
            count = struct.unpack_from("I", info, 16)[0]
            if not 0 < count <= _MAX_ENTRIES // 4:
                return {}
            request = struct.pack("III", _GET_STRINGS, _STATS_SET, count)
            names = _ask(handle, interface, request, _MAX_ENTRIES * _NAME_BYTES)
            values = _ask(handle, interface, struct.pack("II", _GET_STATS, count), _MAX_ENTRIES * 8)
    except OSError:
        return {}
    if (
        struct.unpack_from("I", names, 8)[0] != count
        or struct.unpack_from("I", values, 4)[0] != count
    ):
        return {}
    labels = struct.unpack_from(f"{_NAME_BYTES}s" * count, names, 12)
    return {
        label.partition(b"\0")[0].decode(errors="replace"): value
        for label, value in zip(labels, struct.unpack_from(f"{count}Q", values, 8), strict=True)
    }


def _ask(handle: socket.socket, interface: str, request: bytes, reply_bytes: int) -> bytes:
    buffer = ctypes.create_string_buffer(request, len(request) + reply_bytes)
    address = ctypes.addressof(buffer)
    fcntl.ioctl(handle, _SIOCETHTOOL, struct.pack("16sP16x", interface.encode(), address))
    return buffer.raw

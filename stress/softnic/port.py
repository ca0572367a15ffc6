"""A rank's side of the soft NIC: its heap, its queue pairs, and the stand-in that asks for them."""

import contextlib
import ctypes
import dataclasses
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from typing import Any

import numpy as np

from stress import wire
from stress.errors import CannotStart
from stress.scenario.schema import Scenario
from stress.scenario.topology import Topology
from stress.softnic import build
from stress.softnic.gpu import CudaDriver
from stress.softnic.queues import HEAP_STRIDE, QueueLayout

# The methods of `Port` that a stand-in calls, as native/port.h declares them.
_CALLS = {
    "allocate": CFUNCTYPE(c_bool, c_size_t, POINTER(c_void_p)),
    "write": CFUNCTYPE(c_bool, c_void_p, c_void_p, c_size_t),
    "grow_heap": CFUNCTYPE(c_bool, c_size_t),
    "find_group": CFUNCTYPE(c_bool, c_uint64, c_int, POINTER(c_int)),
    "open_queues": CFUNCTYPE(c_bool, POINTER(c_int), c_int, c_int, c_int, c_void_p),
    "barrier": CFUNCTYPE(c_bool),
    "refuse": CFUNCTYPE(c_bool, c_char_p),
}


class _NativePort(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rank", "ranks", "ranks_per_node", "heaps", "heap_stride")),
        *_CALLS.items(),
    )


# The stand-in may call its port for as long as the process lives.
_ports: list["Port"] = []


@contextlib.contextmanager
def soft_port(scenario: Scenario, rank: int, nic: str, board_fd: int) -> Iterator[None]:
    """Around the import of the library and the making of its buffer. Raises `CannotStart`."""
    library = scenario.backend_info.soft_nic_library
    assert library is not None
    port = Port(CudaDriver(), library, scenario.topology, rank, nic, board_fd)
    _ports.append(port)
    try:
        yield
    finally:
        # The library has its own words for this, which would read as a failure of its own.
        if port.error is not None:
            raise CannotStart(str(port.error)) from None
    if not port.has_queues:
        raise CannotStart(f"{scenario.backend} opened no queue pair on the soft NIC")


class Port:
    def __init__(
        self, gpu: CudaDriver, library: str, topology: Topology, rank: int, nic: str, board_fd: int
    ) -> None:
        """`nic` names the NIC's socket. The NIC follows this rank's markers on its board."""
        self._gpu, self._topology, self._rank = gpu, topology, rank
        self._library = build.LIBRARIES[library]
        self._nic, self._board_fd = nic, board_fd
        self._channel: socket.socket | None = None
        self._heaps = gpu.reserve(topology.ranks * HEAP_STRIDE)
        self._mapped_bytes = 0
        self.has_queues = False
        self.error: Exception | None = None
        self._load(str(build.stand_in(self._library)))

    def allocate(self, size_bytes: int, address: Any) -> None:
        address[0] = self._gpu.allocate(size_bytes)

    def write(self, address: int, source: int, size_bytes: int) -> None:
        self._gpu.write(address, source, size_bytes)

    def grow_heap(self, size_bytes: int) -> None:
        if size_bytes > HEAP_STRIDE:
            raise CannotStart(f"the soft NIC has at most {HEAP_STRIDE >> 30} GiB for one rank")
        start, end = self._mapped_bytes, self._gpu.whole_pages(size_bytes)
        own = self._heaps + self._rank * HEAP_STRIDE + start
        fds = [self._gpu.create(own, end - start)] if end > start else []
        growth = {"heap_bytes": size_bytes, "start": start, "end": end}
        everyone, near = self._meet("heap", growth, fds)
        self._mapped_bytes = end
        for rank, fd in near.items():
            start, end = everyone[rank]["start"], everyone[rank]["end"]
            self._gpu.map(fd, self._heaps + rank * HEAP_STRIDE + start, end - start)
            os.close(fd)

    def find_group(self, group: int, index: int, ranks: Any) -> None:
        everyone, _ = self._meet("group", {"group": group, "index": index})
        for rank, said in enumerate(everyone):
            if said["group"] == group:
                ranks[said["index"]] = rank

    def open_queues(self, peers: Any, count: int, per_peer: int, depth: int, queues: int) -> None:
        if self.has_queues:
            raise CannotStart("the soft NIC serves one buffer in each rank")
        own_heap = self._heaps + self._rank * HEAP_STRIDE
        layout = QueueLayout(
            peers=peers[:count],
            per_peer=per_peer,
            depth=depth,
            has_completion_ring=self._library.has_completion_ring,
            local_origin=0 if self._library.uses_offsets else own_heap,
        )
        size_bytes = self._gpu.whole_pages(layout.size_bytes)
        start = self._gpu.reserve(size_bytes)
        fd = self._gpu.create(start, size_bytes)
        self._gpu.fill(start + layout.completions_at, 0xFF, size_bytes - layout.completions_at)
        addresses = np.stack(list(layout.addresses(start).values()), axis=1)
        ctypes.memmove(queues, addresses.ctypes.data, addresses.nbytes)
        self._meet("queues", dataclasses.asdict(layout), [fd])
        self.has_queues = True

    def barrier(self) -> None:
        self._meet("barrier", {})

    def refuse(self, reason: bytes) -> None:
        raise CannotStart(f"the soft NIC cannot be used: {reason.decode()}")

    def _load(self, path: str) -> None:
        """Ahead of the real library, for whatever is imported from now on. torch keeps its own."""
        stand_in, function = ctypes.CDLL(path, ctypes.RTLD_GLOBAL), self._library.function
        ours, first = (
            ctypes.cast(one[function], c_void_p) for one in (stand_in, ctypes.CDLL(None))
        )
        if ours.value != first.value:
            raise CannotStart(
                f"{self._library.name.upper()} is loaded ahead of the soft NIC's stand-in for it: "
                "take it out of LD_PRELOAD"
            )
        sizes = (self._rank, self._topology.ranks, self._topology.ranks_per_node)
        calls = [kind(self._noting_errors(getattr(self, name))) for name, kind in _CALLS.items()]
        self._native = _NativePort(*sizes, self._heaps, HEAP_STRIDE, *calls)
        stand_in.epstress_attach(ctypes.byref(self._native))

    def _noting_errors(self, method: Callable[..., None]) -> Callable[..., bool]:
        """A Python exception cannot pass through native code."""

        def call(*arguments: Any) -> bool:
            try:
                method(*arguments)
            except Exception as error:
                self.error = self.error or error
                return False
            return True

        return call

    def _meet(
        self, topic: str, said: dict[str, Any], fds: Sequence[int] = ()
    ) -> tuple[list[Any], dict[int, int]]:
        """Waits for every rank. Returns what each said, and the new heap memory of this node's."""
        try:
            if self._channel is None:
                self._channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._channel.connect(f"\0{self._nic}")
                wire.send(self._channel, ["join", self._rank], [self._board_fd])
            wire.send(self._channel, [topic, said], fds)
            answer, near_fds = wire.receive(self._channel)
        except ConnectionError:
            answer = []
        for fd in fds:
            os.close(fd)
        if not answer:
            raise CannotStart("the soft NIC ended while the ranks were connecting to it")
        everyone, near = answer
        return everyone, dict(zip(near, near_fds, strict=True))

"""The NIC's side of the ranks' ports: it maps their memory, and lets them meet one another."""

import os
import socket
from typing import Any

from stress import wire
from stress.errors import CannotStart
from stress.markers.board import Board
from stress.markers.position import NOWHERE
from stress.markers.ring import POSITION, RingReader
from stress.scenario.topology import Topology
from stress.softnic.gpu import CudaDriver
from stress.softnic.queues import HEAP_STRIDE, QueueLayout, Queues


class Switchboard:
    def __init__(self, gpu: CudaDriver, topology: Topology) -> None:
        self._gpu, self._topology = gpu, topology
        self._heaps = gpu.reserve(topology.ranks * HEAP_STRIDE)
        self._heap_bytes = [0] * topology.ranks
        self._ranks: dict[socket.socket, int] = {}
        self._markers: dict[int, RingReader] = {}
        self._positions = [NOWHERE] * topology.ranks
        # By rank: the topic, the words and the file descriptors of those that wait for the rest.
        self._waiting: dict[int, tuple[str, Any, list[int]]] = {}
        # None until every rank has opened its own.
        self.queues: Queues | None = None

    def hear(self, channel: socket.socket) -> bool:
        """False once this rank is gone. Its memory stays mapped, as a dead host's would."""
        message, fds = wire.receive(channel)
        if not message:
            return False
        topic, said = message
        if topic == "join":
            self._ranks[channel] = said
            self._markers[said] = RingReader(Board(fds[0], self._topology.ranks).device_ring)
            return True
        self._waiting[self._ranks[channel]] = topic, said, fds
        if len(self._waiting) == self._topology.ranks:
            self._answer()
        return True

    def positions(self) -> list[int]:
        """Each rank's last marker."""
        for rank, ring in self._markers.items():
            if len(markers := ring.drain()):
                self._positions[rank] = int(markers[-1, POSITION])
        return list(self._positions)

    def _answer(self) -> None:
        topics, everyone, fds = zip(*(one for _, one in sorted(self._waiting.items())), strict=True)
        self._waiting = {}
        if len(set(topics)) > 1:
            raise CannotStart("the ranks do not set up their buffers in the same way")
        memory = {rank: own[0] for rank, own in enumerate(fds) if own}
        if topics[0] == "queues":
            self._open([QueueLayout(**said) for said in everyone], memory)
        elif topics[0] == "heap":
            for rank, fd in memory.items():
                start, end = everyone[rank]["start"], everyone[rank]["end"]
                self._gpu.map(fd, self._heaps + rank * HEAP_STRIDE + start, end - start)
            self._heap_bytes = [said["heap_bytes"] for said in everyone]
        if self.queues is not None:
            self.queues.set_heap_sizes(self._heap_bytes)
        for channel, rank in self._ranks.items():
            node = self._topology.ranks_of(self._topology.node_of(rank))
            near = [
                peer for peer in node if topics[0] == "heap" and peer in memory and peer != rank
            ]
            try:
                wire.send(channel, [everyone, near], [memory[peer] for peer in near])
            except OSError:
                # That rank has died, which its agent reports.
                continue
        for fd in memory.values():
            os.close(fd)

    def _open(self, layouts: list[QueueLayout], memory: dict[int, int]) -> None:
        starts = []
        for rank, layout in enumerate(layouts):
            size_bytes = self._gpu.whole_pages(layout.size_bytes)
            starts.append(self._gpu.reserve(size_bytes))
            self._gpu.map(memory[rank], starts[-1], size_bytes)
        records = self._gpu.records(sum(layout.count for layout in layouts))
        self.queues = Queues(records, layouts, starts, self._heaps)

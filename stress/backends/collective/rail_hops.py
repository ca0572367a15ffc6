"""One hop of route `rail`: a message to and from each of a few peers, and who is still awaited."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from enum import IntEnum

import numpy as np
import torch
import torch.distributed as dist

from stress.backends.protocol import Setup

# By peer rank. Each is contiguous.
Messages = Mapping[int, torch.Tensor]
# Waits for up to `_LOOK_S`, and returns the peers that the hop is still not done with.
Look = Callable[[], Collection[int]]

_LOOK_S = 0.02


class Hop(IntEnum):
    """In the order of a round. `RAIL` joins equal local indices, and `NODE` one node's ranks."""

    COUNTS_RAIL = 0
    COUNTS_NODE = 1
    DISPATCH_RAIL = 2
    DISPATCH_NODE = 3
    COMBINE_NODE = 4
    COMBINE_RAIL = 5


class Hops(ABC):
    """Every peer gets a message in every hop, even an empty one, so silence is never normal."""

    def __init__(self, setup: Setup, group: dist.ProcessGroup) -> None:
        self._setup = setup
        self._group = group
        self._timeout_s: float = setup.options.get("timeout") or setup.timeout_s
        self._sent, self._received, self._awaited = (
            setup.peer_counters.get(name, np.zeros(setup.num_ranks, np.int64))
            for name in ("sent", "received", "awaited")
        )

    def start(
        self, hop: Hop, outgoing: Messages, rows: Mapping[int, int]
    ) -> Callable[[], list[torch.Tensor]]:
        """Send, and expect this many `rows` of each peer. They are returned in that order."""
        rank = self._setup.rank
        own = outgoing[rank]
        shapes = {peer: (count, *own.shape[1:]) for peer, count in rows.items() if peer != rank}
        if not shapes:
            return lambda: [own]
        drops = self._setup.drops if hop >= Hop.DISPATCH_RAIL else ()
        dropped = {peer for _, peer, due in drops if peer in shapes and due()}
        # A dropped message counts as sent: to the sender, a lost one looks like any other.
        self._sent[list(shapes)] += 1
        leaving = {peer: outgoing[peer] for peer in shapes if peer not in dropped}
        incoming, look = self._post(hop, leaving, shapes, own.dtype)

        def finish() -> list[torch.Tensor]:
            self._await(hop, look)
            return [own if peer == rank else incoming[peer] for peer in rows]

        return finish

    def expect(self, hop: Hop, rows: Mapping[int, int], like: torch.Tensor) -> None:
        """The next hop's `rows`. A library that can receive them early also awaits them early."""
        return

    @abstractmethod
    def _post(
        self, hop: Hop, leaving: Messages, shapes: Mapping[int, tuple[int, ...]], dtype: torch.dtype
    ) -> tuple[Messages, Look]:
        """Start the transfers, and count each message in `_received` once it has come."""

    def _await(self, hop: Hop, look: Look) -> None:
        waited_s, looked_s = 0.0, time.monotonic()
        while pending := sorted(look()):
            flags = np.zeros_like(self._awaited)
            flags[pending] = 1
            self._awaited[:] = flags
            # Time for which this rank was itself stopped is not its peers' silence.
            waited_s += min(time.monotonic() - looked_s, 25 * _LOOK_S)
            looked_s = time.monotonic()
            if waited_s > self._timeout_s:
                peers = ", ".join(f"awaited rank {peer}" for peer in pending)
                raise TimeoutError(
                    f"epstress rail timeout: rank {self._setup.rank}, hop {hop.name.lower()}, "
                    f"{peers}"
                ) from None
        if waited_s:
            self._awaited[:] = 0


class GlooHops(Hops):
    """Gloo tells of a message only to a thread that waits for it, so each peer gets a thread."""

    def __init__(self, setup: Setup, group: dist.ProcessGroup) -> None:
        super().__init__(setup, group)
        self._waiters = ThreadPoolExecutor(2 * setup.num_ranks, "rail")
        self._early: dict[int, tuple[torch.Tensor, Future[None]]] = {}
        # When a wait of Gloo's own expires, it closes the healthy connections too.
        self._patience = timedelta(seconds=self._timeout_s + setup.timeout_s)

    def expect(self, hop: Hop, rows: Mapping[int, int], like: torch.Tensor) -> None:
        def receive(peer: int, work: dist.Work) -> None:
            work.wait(self._patience)
            self._received[peer] += 1

        for peer in rows.keys() - {self._setup.rank}:
            into = like.new_empty((rows[peer], *like.shape[1:]))
            work = self._group.recv([into], peer, hop)
            self._early[peer] = into, self._waiters.submit(receive, peer, work)

    def _post(
        self, hop: Hop, leaving: Messages, shapes: Mapping[int, tuple[int, ...]], dtype: torch.dtype
    ) -> tuple[Messages, Look]:
        early, self._early = self._early, {}
        incoming = {
            p: torch.empty(shape, dtype=dtype) for p, shape in shapes.items() if p not in early
        }
        receives = {peer: self._group.recv([into], peer, hop) for peer, into in incoming.items()}
        incoming |= {peer: into for peer, (into, _) in early.items()}
        sends = {peer: self._group.send([message], peer, hop) for peer, message in leaving.items()}

        def complete(peer: int) -> None:
            if peer in early:
                early[peer][1].result()
            else:
                receives[peer].wait(self._patience)
                self._received[peer] += 1
            if peer in sends:
                sends[peer].wait(self._patience)

        futures = {self._waiters.submit(complete, peer): peer for peer in incoming}

        def look() -> list[int]:
            done, pending = wait(futures, _LOOK_S)
            for future in done:
                future.result()
            also = [peer for peer, (_, future) in self._early.items() if not future.done()]
            return [futures[future] for future in pending] + (also if pending else [])

        return incoming, look


class NcclHops(Hops):
    """NCCL completes a hop as a whole. A last byte on each message shows which ones have come.

    Transfers that share a channel queue behind each other, so a healthy peer can be awaited
    along with the one that is missing.
    """

    def __init__(self, setup: Setup, group: dist.ProcessGroup) -> None:
        super().__init__(setup, group)
        # The group's watchdog has the same timeout, and would abort the process first.
        self._timeout_s *= 0.9
        self._mark = torch.ones(1, dtype=torch.uint8, device=setup.device)
        self._marks = torch.zeros(setup.num_ranks, dtype=torch.uint8, pin_memory=True)
        self._side = torch.cuda.Stream(setup.device)

    def _post(
        self, hop: Hop, leaving: Messages, shapes: Mapping[int, tuple[int, ...]], dtype: torch.dtype
    ) -> tuple[Messages, Look]:
        operations, frames, incoming = [], {}, {}
        for peer, shape in shapes.items():
            size_bytes = int(np.prod(shape)) * dtype.itemsize
            frames[peer] = frame = self._mark.new_empty(size_bytes + 1)
            frame[-1:].zero_()
            incoming[peer] = frame[:-1].view(dtype).view(shape)
            operations.append(dist.P2POp(dist.irecv, frame, peer, self._group))
        for peer, message in leaving.items():
            parts = [message.flatten().view(torch.uint8)] if message.numel() else []
            frame = torch.cat([*parts, self._mark])
            operations.append(dist.P2POp(dist.isend, frame, peer, self._group))
        cleared = torch.cuda.current_stream().record_event()
        works = dist.batch_isend_irecv(operations)
        unseen = set(shapes)

        def look() -> set[int]:
            end_s = time.monotonic() + _LOOK_S
            while not all(work.is_completed() for work in works):
                if time.monotonic() > end_s:
                    if cleared.query():
                        self._count(unseen, self._marked({peer: frames[peer] for peer in unseen}))
                    # With everything received, it is a send that some peer has not taken.
                    return unseen or set(shapes)
                time.sleep(0)
            for work in works:
                work.wait()
            # The send buffers must live until here.
            operations.clear()
            self._count(unseen, list(unseen))
            return set()

        return incoming, look

    def _count(self, unseen: set[int], peers: list[int]) -> None:
        self._received[peers] += 1
        unseen.difference_update(peers)

    def _marked(self, frames: Messages) -> list[int]:
        """Plain copies on a stream of their own: loading a kernel would wait for NCCL's."""
        with torch.cuda.stream(self._side):
            for peer, frame in frames.items():
                self._marks[peer : peer + 1].copy_(frame[-1:], non_blocking=True)
        self._side.synchronize()
        return [peer for peer in frames if self._marks[peer]]

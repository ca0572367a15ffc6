"""The NIC's own process. It ends when its agent closes their connection, or dies."""

import os
import selectors
import signal
import socket
import struct
import sys
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from stress.errors import CannotStart
from stress.machine.processes import signal_on_parent_death
from stress.scenario.rdma_schedule import Hold
from stress.scenario.schema import Scenario
from stress.softnic import build
from stress.softnic.counters import Counters
from stress.softnic.fabric import Fabric
from stress.softnic.gpu import CudaDriver
from stress.softnic.switchboard import Switchboard

# Between two passes, so that an idle NIC leaves the GPU to the ranks.
_REST_S = 0.0003
_CREDENTIALS = struct.Struct("3i")


@dataclass(frozen=True, kw_only=True)
class Question:
    # The indices of the faults that are in force from now on.
    arm: tuple[int, ...] = ()
    with_counters: bool = False


@dataclass(frozen=True, kw_only=True)
class Status:
    # Why the NIC has stopped working. Nothing else is then known.
    problem: str | None = None
    passes: int = 0
    # The faults that have met a request, and those that have ended.
    acted: frozenset[int] = frozenset()
    over: frozenset[int] = frozenset()
    # The holds that have kept a request waiting. The latest of them come with the counters.
    num_holds: int = 0
    holds: list[Hold] = field(default_factory=list)
    # The sender of each bad request, and what is wrong with it.
    malformed: list[tuple[int, str]] = field(default_factory=list)
    counters: Counters | None = None


class Nic:
    def __init__(
        self, scenario: Scenario, gpu: CudaDriver, agent: Connection, listener: socket.socket
    ) -> None:
        self._scenario, self._gpu = scenario, gpu
        self._agent, self._listener = agent, listener
        self._switchboard = Switchboard(gpu, scenario.topology)
        self._fabric: Fabric | None = None
        self._armed: list[int] = []
        self._selector = selectors.DefaultSelector()
        self._selector.register(agent, selectors.EVENT_READ, self._answer_agent)
        self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def run(self) -> None:
        while True:
            for key, _ in self._selector.select(None if self._fabric is None else 0):
                key.data()
            queues = self._switchboard.queues
            if queues is None:
                continue
            if self._fabric is None:
                self._fabric = Fabric(self._scenario, queues, self._gpu.serve, time.monotonic())
            while self._armed:
                self._fabric.arm(self._armed.pop(0))
            self._fabric.run_pass(self._switchboard.positions(), time.monotonic())
            time.sleep(_REST_S)

    def _accept(self) -> None:
        """The socket has no file, and so no permissions to keep other users out."""
        channel, _ = self._listener.accept()
        peer = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[1] == os.getuid():
            self._selector.register(channel, selectors.EVENT_READ, lambda: self._hear(channel))
        else:
            channel.close()

    def _hear(self, channel: socket.socket) -> None:
        if not self._switchboard.hear(channel):
            self._selector.unregister(channel)

    def _answer_agent(self) -> None:
        question: Question = self._agent.recv()
        self._armed += question.arm
        fabric, status = self._fabric, Status()
        if fabric is not None:
            status = Status(
                passes=fabric.passes,
                acted=frozenset(at for at, rule in fabric.rules.items() if rule.has_acted),
                over=frozenset(at for at, rule in fabric.rules.items() if rule.is_over),
                num_holds=fabric.scheduler.num_acted,
                holds=list(fabric.scheduler.acted) if question.with_counters else [],
                malformed=fabric.malformed(),
                counters=fabric.counters(time.monotonic()) if question.with_counters else None,
            )
        self._agent.send(status)


def main(agent_fd: int, listener_fd: int) -> None:
    # One that was stopped along with its node must wake to see that its agent is gone.
    signal_on_parent_death(signal.SIGCONT)
    agent, listener = Connection(agent_fd), socket.socket(fileno=listener_fd)
    try:
        scenario = agent.recv()
        gpu = CudaDriver()
        gpu.load_engine(build.engine(gpu.architecture).read_bytes())
        Nic(scenario, gpu, agent, listener).run()
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        agent.send(Status(problem=str(error) if isinstance(error, CannotStart) else repr(error)))
        sys.exit(1)

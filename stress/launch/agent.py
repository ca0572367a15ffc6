"""One for each node: forks its ranks, witnesses them and ends them. It never touches CUDA."""

import contextlib
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from stress import __version__
from stress.launch.addresses import data_network
from stress.launch.forks import ForkServer
from stress.launch.heap import forget_one_heap
from stress.launch.nic_process import NicProcess
from stress.launch.reports import Launch, NodeInfo, NodeReport
from stress.launch.witness import Witness
from stress.machine.probe import Connections, Responder, connections_of
from stress.machine.processes import Process, is_running, look_up
from stress.machine.usage import NodeUsage, node_usage
from stress.markers.board import FaultEvent, Slot
from stress.markers.status import RankAccount
from stress.rank.job import DUMP_STACKS, Job
from stress.softnic.process import Question, Status

T = TypeVar("T")

POLL_S = 0.25
# An agent that hears nothing from its driver for this long kills its ranks.
LEASE_S = 20.0
_TICK_S, _CALM_TICK_S = 0.05, 0.25
_LOOK_S = 0.5
_DUMP_S = 0.15


class Agent:
    """Its methods are called from several threads. One more thread watches between calls."""

    def __init__(self, node: int) -> None:
        forget_one_heap()
        self._node = node
        self._changed = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._server: ForkServer | None = None
        self._nic: NicProcess | None = None
        self._listener: socket.socket | None = None
        self._witnesses: dict[int, Witness] = {}
        self._responders: list[Responder] = []
        self._unforked: list[Witness] = []
        self._undead: list[Process] = []
        self._origin_ns = 0
        self._silence_s = self._looked_s = 0.0
        self._stopping = self._abandoned = self._forking = self._told_done = False
        self._cannot_start: str | None = None
        threading.Thread(target=self._monitor, name="monitor", daemon=True).start()

    def describe(self, loopback: bool) -> NodeInfo:
        address, interface = ("127.0.0.1", "lo") if loopback else data_network()
        return NodeInfo(
            version=__version__,
            host=socket.gethostname(),
            boot_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            address=address,
            interface=interface,
            visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )

    def clock_ns(self) -> int:
        return time.monotonic_ns()

    def execute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function on this node, such as a reader of its hardware or a probe."""
        return function(*arguments)

    def prepare(self, launch: Launch) -> None:
        """Start a fork server, unless the one that is there will do."""
        with self._changed:
            if self._server is not None and (self._server.gone or self._server.launch != launch):
                self._drop_server()
            if self._server is None:
                self._server = server = ForkServer(launch)
                self._selector.register(server.channel, selectors.EVENT_READ, self._hear_server)
                self._selector.register(server.output.fd, selectors.EVENT_READ, server.listen)

    def listen(self, address: str) -> int:
        """Take a port for rank 0's rendezvous. Holding it leaves no race for it."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        return int(self._listener.getsockname()[1])

    def start(self, job: Job, origin_ns: int) -> None:
        """`origin_ns` is when the run began, on this host's clock."""
        with self._changed:
            assert self._server is not None and not self._witnesses
            # One agent can be a different node in each run.
            self._node = job.node
            self._origin_ns, self._silence_s = origin_ns, 0.0
            self._stopping = self._abandoned = self._told_done = False
            self._cannot_start = None
            if job.nic_socket is not None and job.node == 0:
                self._nic = NicProcess(job.scenario, job.nic_socket, self._server.launch)
            for rank in job.scenario.topology.ranks_of(self._node):
                witness = self._witnesses[rank] = Witness(job.scenario, rank, origin_ns)
                for pipe in (witness.output, witness.events):
                    self._selector.register(pipe.fd, selectors.EVENT_READ, witness.look)
            self._unforked = list(self._witnesses.values())
            self._server.load(job)
            if self._server.gone:
                self._lose_server()
            elif self._server.ready:
                self._fork_next()

    def poll(self) -> NodeReport:
        """Answers at once if something has gone wrong or all is done, or else after a while."""
        with self._changed:
            self._silence_s = 0.0
            self._changed.wait_for(self._has_news, POLL_S)
            return self._report(final=False)

    def hold(self) -> int:
        """Let no rank start another step. Returns the most steps that one has started."""
        with self._changed:
            for witness in self._witnesses.values():
                witness.board.slots[Slot.LIMIT] = 0
            return max(w.board.slots[Slot.STARTED_STEPS] for w in self._witnesses.values())

    def end_at(self, step: int) -> None:
        with self._changed:
            for witness in self._witnesses.values():
                witness.end_at(step)

    def release(self, fault: int) -> None:
        """Let the ranks that wait for this cluster fault go on."""
        with self._changed:
            for witness in self._witnesses.values():
                witness.board.faults[fault, FaultEvent.RELEASED] = 1

    def ask_nic(self, question: Question) -> Status | None:
        nic = self._nic
        return None if nic is None else nic.ask(question)

    def accounts(self) -> dict[int, RankAccount]:
        with self._changed:
            return {rank: witness.account() for rank, witness in self._witnesses.items()}

    def usage(self) -> NodeUsage:
        with self._changed:
            server = self._server.pid if self._server and not self._server.gone else None
            ranks, undead = self._running(), list(self._undead)
        return node_usage(
            server, ranks, [p.pid for p in undead if is_running(p.pid, p.start_ticks)]
        )

    def answer_probes(self, address: str) -> tuple[Connections, dict[str, int]]:
        """Until the run ends. Returns the ranks' connections, and a port on each address in use.

        `address` is listened on even if the ranks have no connection yet.
        """
        with self._changed:
            connections = connections_of(w.pid for w in self._witnesses.values() if w.pid)
            for host in {address, *(local for local, _ in connections)} if self._witnesses else ():
                # An address can go down with its link, and is then not probed.
                with contextlib.suppress(OSError):
                    self._responders.append(Responder(host))
            return connections, dict(responder.address for responder in self._responders)

    def stop(self, dump_stacks: bool, timeout_s: float) -> NodeReport:
        """Kill the ranks, and wait until they have let go of their memory."""
        with self._changed:
            self._unforked = []
            if dump_stacks:
                self._dump_stacks()
            self._kill_ranks()
            self._changed.wait_for(self._all_gone, timeout_s)
            self._end_nic()
            report = self._report(final=True)
            if not self._all_gone():
                self._undead += filter(None, map(look_up, self._running().values()))
                # What it would still say of these ranks must not be taken for the next run's.
                self._drop_server()
            for witness in self._witnesses.values():
                for pipe in (witness.output, witness.events):
                    self._selector.unregister(pipe.fd)
                witness.close()
            self._witnesses = {}
            self._close_listener()
            while self._responders:
                self._responders.pop().close()
            self._changed.notify_all()
            return report

    def close(self) -> None:
        with self._changed:
            self._end_nic()
            self._drop_server()

    def _has_news(self) -> bool:
        witnesses = self._witnesses.values()
        just_done = not self._told_done and all(witness.done for witness in witnesses)
        return not witnesses or just_done or any(witness.urgent for witness in witnesses)

    def _running(self) -> dict[int, int]:
        return {rank: w.pid for rank, w in self._witnesses.items() if w.pid and not w.gone}

    def _all_gone(self) -> bool:
        return not self._forking and all(w.gone or not w.pid for w in self._witnesses.values())

    def _report(self, final: bool) -> NodeReport:
        ranks = [witness.report(final) for witness in self._witnesses.values()]
        lacks = [self._cannot_start, *(w.cannot_start for w in self._witnesses.values())]
        self._looked_s = time.monotonic()
        self._told_done = all(part.status.done for part in ranks)
        return NodeReport(
            node=self._node,
            time_s=(time.monotonic_ns() - self._origin_ns) / 1e9,
            ranks=ranks,
            cannot_start=next(filter(None, lacks), None),
            abandoned=self._abandoned,
        )

    def _monitor(self) -> None:
        tick_s = _CALM_TICK_S
        try:
            while True:
                before = time.monotonic()
                ready = self._selector.select(tick_s)
                with self._changed:
                    self._handle(ready)
                    # Time for which this process was itself stopped is not the driver's silence.
                    self._tick(min(time.monotonic() - before, 2 * _CALM_TICK_S))
                    if ready or self._has_news():
                        self._changed.notify_all()
                    busy = any(witness.needs_ticks for witness in self._witnesses.values())
                    tick_s = _TICK_S if busy else _CALM_TICK_S
        except BaseException as error:
            # With nobody watching, the run would end in a stall and an accusation.
            self._cannot_start = f"the agent of node {self._node} failed: {error!r}"
            raise

    def _handle(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, _ in ready:
            # Another thread may have closed it since, and even reused its number.
            if self._selector.get_map().get(key.fd) is key:
                handler: Callable[[], None] = key.data
                handler()

    def _tick(self, elapsed_s: float) -> None:
        if not self._witnesses:
            return
        self._silence_s += elapsed_s
        if self._silence_s > LEASE_S and not self._stopping:
            self._abandoned = True
            self._kill_ranks()
            self._end_nic()
        for witness in self._witnesses.values():
            witness.note_starvation()
            if witness.faults.thaw_is_due(witness.now_ns()):
                self._signal(witness, signal.SIGCONT)
        if time.monotonic() - self._looked_s > _LOOK_S:
            self._looked_s = time.monotonic()
            for witness in self._witnesses.values():
                witness.look()

    def _hear_server(self) -> None:
        assert self._server is not None
        kind, *details = self._server.receive() or ["gone"]
        if kind == "gone":
            self._selector.unregister(self._server.channel)
            self._lose_server()
        elif kind == "exited":
            rank, code = details
            if rank in self._witnesses:
                self._witnesses[rank].exited(code)
        else:
            if kind == "forked":
                self._forking = False
                self._witnesses[details[0]].forked(details[1])
            self._fork_next()

    def _fork_next(self) -> None:
        """One at a time, so that neither end of the channel can fill up."""
        if self._server is None or not self._unforked:
            return
        witness, self._forking = self._unforked.pop(0), True
        fds = [witness.board.fd, witness.output.child_fd, witness.events.child_fd]
        listener = [self._listener.fileno()] if self._listener and witness.rank == 0 else []
        self._server.send(["fork", witness.rank], fds + listener)
        self._close_listener()

    def _lose_server(self) -> None:
        assert self._server is not None
        self._server.listen()
        self._forking = False
        if self._unforked or any(not w.pid for w in self._witnesses.values()):
            said = next(filter(None, reversed(self._server.last_words)), "it printed nothing")
            self._cannot_start = f"the ranks of node {self._node} cannot be started: {said}"
        for witness in self._witnesses.values():
            if witness.pid and not witness.gone:
                # A rank asks the kernel for SIGKILL when its server dies.
                witness.exited(-signal.SIGKILL)

    def _dump_stacks(self) -> None:
        """Into each rank's log. A rank that is still being forked would die of the signal."""
        running = [w for w in self._witnesses.values() if w.has_marked and not w.done]
        for witness in running:
            self._signal(witness, DUMP_STACKS)
        self._changed.wait_for(lambda: not running, _DUMP_S)

    def _kill_ranks(self) -> None:
        self._stopping, self._unforked = True, []
        for witness in self._witnesses.values():
            witness.dismiss()
        for witness in self._witnesses.values():
            self._signal(witness, signal.SIGKILL)

    def _signal(self, witness: Witness, number: int) -> None:
        if self._server is not None:
            self._server.send(["signal", witness.rank, number])

    def _end_nic(self) -> None:
        if self._nic is not None:
            self._nic.close()
            self._nic = None

    def _close_listener(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def _drop_server(self) -> None:
        if self._server is not None:
            if not self._server.gone:
                self._selector.unregister(self._server.channel)
            self._selector.unregister(self._server.output.fd)
            self._server.close()
            self._server, self._forking = None, False

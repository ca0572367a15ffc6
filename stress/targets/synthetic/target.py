"""The synthetic ranks of one node: forks them, watches them and ends them."""

import selectors
import signal
import socket
import threading
import time

from stress.machine import stacks
from stress.machine.processes import Process, is_running, look_up
from stress.machine.rank_processes import Status as ProcessStatus
from stress.machine.rank_processes import read_state
from stress.machine.usage import NodeUsage, node_usage
from stress.markers.board import FaultEvent, Slot
from stress.markers.status import RankCounters
from stress.softnic.process import Question, Status
from stress.targets.reports import Launch, NodeTiming, RankReport
from stress.targets.synthetic.forks import ForkServer
from stress.targets.synthetic.nic_process import NicProcess
from stress.targets.synthetic.rank.job import DUMP_STACKS, Job
from stress.targets.synthetic.rank_monitor import RankMonitor
from stress.targets.synthetic.standstill import StandstillClock
from stress.targets.target import Target

_LOOK_S, _URGENT_LOOK_S = 0.5, 0.04
_DUMP_S, _PY_SPY_S = 0.15, 3.0


class SyntheticRanks(Target):
    def __init__(self, changed: threading.Condition, selector: selectors.BaseSelector) -> None:
        super().__init__(changed, selector)
        self._server: ForkServer | None = None
        self._nic: NicProcess | None = None
        self._listener: socket.socket | None = None
        self._monitors: dict[int, RankMonitor] = {}
        self._unforked: list[RankMonitor] = []
        # Ranks that outlived their SIGKILL, as one that is stuck in a driver does.
        self._unkillable: list[Process] = []
        self._standstill: StandstillClock | None = None
        self._node = 0
        self._looked_s = 0.0
        self._forking = self._told_done = False
        self._cannot_start: str | None = None

    def prepare(self, launch: Launch) -> None:
        """Start a fork server, unless the one that is there will do."""
        if self._server is not None and (self._server.gone or self._server.launch != launch):
            self._drop_server()
        if self._server is None:
            self._server = server = ForkServer(launch)
            self._selector.register(server.channel, selectors.EVENT_READ, self._hear_server)
            self._selector.register(server.output.fd, selectors.EVENT_READ, server.listen)

    def start(self, job: Job, origin_ns: int) -> None:
        assert self._server is not None and not self._monitors
        self._node, self._told_done, self._cannot_start = job.node, False, None
        self._standstill = StandstillClock() if job.scenario.deadlines.is_auto else None
        if job.nic_socket is not None and job.node == 0:
            self._nic = NicProcess(job.scenario, job.nic_socket, self._server.launch)
        for rank in job.scenario.topology.ranks_of(job.node):
            monitor = self._monitors[rank] = RankMonitor(job.scenario, rank, origin_ns)
            for pipe in (monitor.output, monitor.events):
                self._selector.register(pipe.fd, selectors.EVENT_READ, monitor.look)
        self._unforked = list(self._monitors.values())
        self._server.load(job)
        if self._server.gone:
            self._lose_server()
        elif self._server.ready:
            self._fork_next()

    def status(self, final: bool = False) -> list[RankReport]:
        ranks = [monitor.report(final) for monitor in self._monitors.values()]
        self._looked_s = time.monotonic()
        self._told_done = all(part.status.done for part in ranks)
        return ranks

    def timing(self) -> NodeTiming | None:
        if self._standstill is None or not self._monitors:
            return None
        monitors = self._monitors.values()
        progress_ns = self._time_a_standstill(self._standstill, now=True)
        now_ns = next(iter(monitors)).now_ns()
        blocked_s = max(monitor.output.blocked_s for monitor in monitors)
        return NodeTiming(
            progress_s=progress_ns / 1e9,
            idle_s=max(0, now_ns - progress_ns) / 1e9,
            counted_s=max(0.0, self._standstill.counted_s - blocked_s),
            gaps=tuple(filter(None, (one.gaps.take() for one in monitors if one.gaps))),
            has_a_new_shape=any(monitor.has_a_new_shape for monitor in monitors),
        )

    def inject(self, fault: int) -> None:
        """The ranks have been waiting for it, and go on."""
        for monitor in self._monitors.values():
            monitor.board.faults[fault, FaultEvent.RELEASED] = 1

    def evidence(self) -> dict[int, RankCounters]:
        return {rank: monitor.account() for rank, monitor in self._monitors.items()}

    def stop(self, dump_stacks: bool, timeout_s: float) -> list[RankReport]:
        """Waits until the ranks have let go of their memory."""
        self._unforked = []
        if dump_stacks:
            self._dump_stacks(min(_PY_SPY_S, timeout_s / 2))
        self._kill_ranks()
        self._changed.wait_for(self._all_gone, timeout_s)
        self._end_nic()
        ranks = self.status(final=True)
        self._cannot_start = self.cannot_start
        if not self._all_gone():
            self._unkillable += filter(None, map(look_up, self.pids.values()))
            # What it would still say of these ranks must not be taken for the next run's.
            self._drop_server()
        for monitor in self._monitors.values():
            for pipe in (monitor.output, monitor.events):
                self._selector.unregister(pipe.fd)
            monitor.close()
        self._monitors = {}
        self._close_listener()
        return ranks

    def kill(self) -> None:
        self._kill_ranks()
        self._end_nic()

    def close(self) -> None:
        self._end_nic()
        self._drop_server()

    def tick(self) -> None:
        for monitor in self._monitors.values():
            monitor.note_starvation()
            if monitor.faults.thaw_is_due(monitor.now_ns()):
                self._signal(monitor, signal.SIGCONT)
        if self._standstill is not None:
            self._time_a_standstill(self._standstill)
        if time.monotonic() - self._looked_s > _LOOK_S:
            self._looked_s = time.monotonic()
            for monitor in self._monitors.values():
                monitor.look()

    def usage(self) -> NodeUsage:
        with self._changed:
            server = self._server.pid if self._server and not self._server.gone else None
            ranks, unkillable = self.pids, list(self._unkillable)
        left = [one.pid for one in unkillable if is_running(one.pid, one.start_ticks)]
        return node_usage(server, ranks, left)

    @property
    def pids(self) -> dict[int, int]:
        return {rank: one.pid for rank, one in self._monitors.items() if one.pid and not one.gone}

    @property
    def is_running(self) -> bool:
        return bool(self._monitors)

    @property
    def has_news(self) -> bool:
        monitors = self._monitors.values()
        just_done = not self._told_done and all(monitor.done for monitor in monitors)
        stands = self._standstill is not None and self._standstill.is_urgent
        is_due = stands and time.monotonic() - self._looked_s > _URGENT_LOOK_S
        return just_done or is_due or any(monitor.urgent for monitor in monitors)

    @property
    def needs_fast_ticks(self) -> bool:
        is_timed = self._standstill is not None
        return any(is_timed or monitor.needs_ticks for monitor in self._monitors.values())

    @property
    def cannot_start(self) -> str | None:
        lacks = [self._cannot_start, *(one.cannot_start for one in self._monitors.values())]
        return next(filter(None, lacks), None)

    # The driver calls the next four through `Agent.ask`, which does not hold `changed`.

    def listen(self, address: str) -> int:
        """Take a port for rank 0's rendezvous. Holding it leaves no race for it."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        return int(self._listener.getsockname()[1])

    def hold(self) -> int:
        """Let no rank start another step. Returns the most steps that one has started."""
        with self._changed:
            for monitor in self._monitors.values():
                monitor.board.slots[Slot.LIMIT] = 0
            return max(one.board.slots[Slot.STARTED_STEPS] for one in self._monitors.values())

    def end_at(self, step: int) -> None:
        with self._changed:
            for monitor in self._monitors.values():
                monitor.end_at(step)

    def ask_nic(self, question: Question) -> Status | None:
        nic = self._nic
        return None if nic is None else nic.ask(question)

    def _time_a_standstill(self, clock: StandstillClock, now: bool = False) -> int:
        """Returns when the node last made progress."""
        monitors = self._monitors.values()
        progress_ns = max(monitor.progress_ns() for monitor in monitors)
        clock.look(progress_ns, self.pids.values(), any(one.is_held for one in monitors), now)
        return progress_ns

    def _all_gone(self) -> bool:
        return not self._forking and all(one.gone or not one.pid for one in self._monitors.values())

    def _hear_server(self) -> None:
        assert self._server is not None
        kind, *details = self._server.receive() or ["gone"]
        if kind == "gone":
            self._selector.unregister(self._server.channel)
            self._lose_server()
        elif kind == "exited":
            rank, code = details
            if rank in self._monitors:
                self._monitors[rank].exited(code)
        else:
            if kind == "forked":
                self._forking = False
                self._monitors[details[0]].forked(details[1])
            self._fork_next()

    def _fork_next(self) -> None:
        """One at a time, so that neither end of the channel can fill up."""
        if self._server is None or not self._unforked:
            return
        monitor, self._forking = self._unforked.pop(0), True
        fds = [monitor.board.fd, monitor.output.child_fd, monitor.events.child_fd]
        listener = [self._listener.fileno()] if self._listener and monitor.rank == 0 else []
        self._server.send(["fork", monitor.rank], fds + listener)
        self._close_listener()

    def _lose_server(self) -> None:
        assert self._server is not None
        self._server.listen()
        self._forking = False
        if self._unforked or any(not one.pid for one in self._monitors.values()):
            said = next(filter(None, reversed(self._server.last_words)), "it printed nothing")
            self._cannot_start = f"the ranks of node {self._node} cannot be started: {said}"
        for monitor in self._monitors.values():
            if monitor.pid and not monitor.gone:
                # A rank asks the kernel for SIGKILL when its server dies.
                monitor.exited(-signal.SIGKILL)

    def _dump_stacks(self, py_spy_s: float) -> None:
        """Into each rank's log. A rank that is still being forked would die of the signal."""
        running = [one for one in self._monitors.values() if one.has_marked and not one.done]
        for monitor in running:
            self._signal(monitor, DUMP_STACKS)
        self._changed.wait_for(lambda: not running, _DUMP_S)
        # These take no signal, and are likely to be the cause, so they are read from outside.
        deaf = (ProcessStatus.STOPPED, ProcessStatus.UNINTERRUPTIBLE)
        frozen = {one.pid: one for one in running if one.pid and read_state(one.pid).status in deaf}
        for pid, dump in stacks.dump_stacks(frozen, py_spy_s).items():
            why = f"No stack of the frozen rank: {dump.problem.advice}" if dump.problem else None
            frozen[pid].add_to_log(
                f"[epstress] {why or 'The frozen rank, as py-spy sees it:'}\n{dump.threads}"
            )

    def _kill_ranks(self) -> None:
        self._unforked = []
        for monitor in self._monitors.values():
            monitor.dismiss()
        for monitor in self._monitors.values():
            self._signal(monitor, signal.SIGKILL)

    def _signal(self, monitor: RankMonitor, number: int) -> None:
        if self._server is not None:
            self._server.send(["signal", monitor.rank, number])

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

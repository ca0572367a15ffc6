"""A real server's part on one node: starts it, watches its processes, and ends them."""

import contextlib
import os
import re
import selectors
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from stress.analysis.server_evidence import AuditedCall
from stress.machine.environment import without_secrets
from stress.machine.processes import Process, look_up
from stress.machine.rank_processes import RankProcess, find_rank_processes
from stress.machine.stacks import sample_ranks
from stress.machine.usage import NodeUsage, node_usage
from stress.markers.status import STOPPED_STATES, RankCounters
from stress.targets.reports import Launch, RankReport
from stress.targets.server.command import ServerCommand, title_of
from stress.targets.server.rank_faults import PluginFault, SignalFault
from stress.targets.server_reports import (
    FoundProcess,
    ProcessStatus,
    RankOrder,
    ServerJob,
    ServerStatus,
)
from stress.targets.target import Target

_API_SERVER = "the API server"
# An engine ends its ranks one by one when one of these dies, and the first must not be blamed.
_HELPER = re.compile(
    r"sglang::(detokenizer|data_parallel_controller)|[\w.-]+::(DPCoordinator|APIServer)"
)
# Between two statuses, as between two trials. The oldest output goes first.
_MOST_UNSENT_CHARACTERS = 2**21
_NOTE_FILES_S = 5.0


@dataclass
class _Watched:
    process: Process
    title: str
    # It becomes readable when the process ends.
    pidfd: int | None = None
    stopped_since_s: float | None = None
    died_s: float | None = None


class ServerNode(Target):
    """The server outlives a run only if the driver has called `keep`."""

    def __init__(self, changed: threading.Condition, selector: selectors.BaseSelector) -> None:
        super().__init__(changed, selector)
        self._launch = Launch(env={}, defaults={})
        self._command: ServerCommand | None = None
        self._ranks: list[RankProcess] = []
        self._watched: dict[int, _Watched] = {}
        self._orders: dict[int, RankOrder] = {}
        self._faults: dict[int, SignalFault | PluginFault] = {}
        self._unsent = ServerStatus()
        self._unsent_characters = 0
        self._origin_ns = 0
        self._exited_s: float | None = None
        self._noted_s = 0.0
        self._is_running = self._is_kept = self._is_urgent = False

    def prepare(self, launch: Launch) -> None:
        self._launch = launch

    def start(self, job: ServerJob, origin_ns: int) -> None:
        self._origin_ns, self._is_running, self._is_kept = origin_ns, True, False
        self._unsent.output = [(0.0, text) for _, text in self._unsent.output]
        if self._command is None:
            self._command = ServerCommand(self._launch, job)
            self._selector.register(self._command.output, selectors.EVENT_READ, self._read)

    def status(self) -> list[RankReport]:
        """Only the driver, which sees every node, can tell which process is which rank."""
        return []

    def server_status(self) -> ServerStatus:
        self.tick()
        status, self._unsent = self._unsent, ServerStatus()
        self._unsent_characters, self._is_urgent = 0, False
        if (command := self._command) is not None:
            if self._exited_s is not None:
                status.exit_code, status.exited_s = command.exit_code, self._exited_s
            now_s = self._now_s()
            for pid, one in self._watched.items():
                until_s = now_s if one.died_s is None else one.died_s
                status.processes[pid] = ProcessStatus(
                    title=one.title,
                    stopped_s=0.0 if one.stopped_since_s is None else until_s - one.stopped_since_s,
                    died_s=one.died_s,
                    markers=command.plugin.markers(pid) if command.plugin else None,
                )
        return status

    def inject(self, fault: int) -> None:
        order = self._orders[fault]
        if isinstance(order.action, int):
            self._faults[fault] = SignalFault(order, self._watched[order.pid].process)
        else:
            assert self._command is not None and self._command.plugin is not None
            self._faults[fault] = PluginFault(order, self._command.plugin)
        self._hear_faults()

    def evidence(self) -> dict[int, RankCounters]:
        return {}

    def stop(self, dump_stacks: bool, timeout_s: float) -> list[RankReport]:
        for fault in self._faults.values():
            fault.undo()
        self._hear_faults()
        self._orders, self._faults, self._is_running = {}, {}, False
        if not self._is_kept:
            self.close()
        elif self._command is not None and self._command.plugin is not None:
            self._command.plugin.clear_orders()
        return []

    def kill(self) -> None:
        # What dies from here on has not failed.
        self._forget_processes()
        if self._command is not None:
            self._command.kill()

    def close(self) -> None:
        self._forget_processes()
        if self._command is not None:
            self._read()
            self._unregister(self._command.output)
            self._command.close()
            self._command, self._exited_s = None, None

    def tick(self) -> None:
        if self._command is None:
            return
        self._look()
        self._hear_faults()
        if self._exited_s is None and self._command.exit_code is not None:
            self._read()
            self._exited_s, self._is_urgent = self._now_s(), True
        if time.monotonic() - self._noted_s > _NOTE_FILES_S:
            self._noted_s = time.monotonic()
            self._command.pids()

    def usage(self) -> NodeUsage:
        """The server's own memory is left out: its caches grow as it is used."""
        return node_usage(None, {}, ())

    @property
    def pids(self) -> dict[int, int]:
        return {pid: pid for pid, one in self._watched.items() if one.died_s is None}

    @property
    def is_running(self) -> bool:
        return self._is_running

    @property
    def has_news(self) -> bool:
        return self._is_urgent

    @property
    def needs_fast_ticks(self) -> bool:
        return bool(self._faults)

    @property
    def cannot_start(self) -> str | None:
        plugin = self._command and self._command.plugin
        return plugin.refusal if plugin else None

    # The driver calls the rest through `Agent.ask`, which does not hold `changed`.

    def find_listener(self, port: int | None, default_port: int) -> tuple[str, int] | None:
        if self._command is None or not (found := self._command.listener(port, default_port)):
            return None
        with self._changed:
            self._watch(found[0], _API_SERVER)
        return found[1:]

    def find_ranks(self) -> list[FoundProcess]:
        assert self._command is not None
        pids = self._command.pids()
        self._ranks = [one for one in find_rank_processes(pids) if one.name.engine]
        helpers = {pid: title for pid in pids if _HELPER.match(title := title_of(pid))}
        with self._changed:
            for pid, title in helpers.items():
                self._watch(pid, title)
            for one in self._ranks:
                self._watch(one.pid, one.title)
        return [_describe(one) for one in self._ranks]

    def arm(self, orders: list[RankOrder]) -> None:
        self._orders = {order.fault: order for order in orders}

    def undo(self, fault: int) -> None:
        with self._changed:
            if fault in self._faults:
                self._faults[fault].undo()
                self._hear_faults()
                self._changed.notify_all()

    def stacks(self, host: str, duration_s: float) -> str:
        return sample_ranks(self._ranks, host, duration_s, duration_s, timeout_s=1.0)

    def begin_audit(self) -> None:
        assert self._command is not None and self._command.plugin is not None
        self._command.plugin.begin_audit()

    def end_audit(self) -> dict[int, tuple[AuditedCall, ...]]:
        assert self._command is not None and self._command.plugin is not None
        return self._command.plugin.end_audit()

    def leftovers(self) -> list[str]:
        return self._command.leftovers() if self._command else []

    def keep(self) -> None:
        self._is_kept = True

    def _now_s(self) -> float:
        return (time.monotonic_ns() - self._origin_ns) / 1e9

    def _watch(self, pid: int, title: str) -> None:
        if pid in self._watched or (process := look_up(pid)) is None:
            return
        self._watched[pid] = watched = _Watched(process, title)
        # A kernel without these leaves the order of deaths to the ticks.
        with contextlib.suppress(OSError):
            watched.pidfd = os.pidfd_open(pid)
            self._selector.register(watched.pidfd, selectors.EVENT_READ, self._look)

    def _look(self) -> None:
        """Deaths that are found in one look get one time, since their order is not known."""
        now_s, dead = self._now_s(), []
        for one in (one for one in self._watched.values() if one.died_s is None):
            seen = look_up(one.process.pid)
            if seen is None or seen.start_ticks != one.process.start_ticks or seen.state in "ZX":
                dead.append(one)
            elif seen.state not in STOPPED_STATES:
                one.stopped_since_s = None
            elif one.stopped_since_s is None:
                one.stopped_since_s = now_s
        if dead:
            self._read(now_s)
        for one in dead:
            one.died_s, self._is_urgent = now_s, True
            self._close_pidfd(one)

    def _read(self, time_s: float | None = None) -> None:
        assert self._command is not None
        if (text := self._command.read()) is None:
            self._unregister(self._command.output)
        elif text:
            output = self._unsent.output
            output.append((self._now_s() if time_s is None else time_s, text))
            self._unsent_characters += len(text)
            while self._unsent_characters > _MOST_UNSENT_CHARACTERS:
                self._unsent_characters -= len(output.pop(0)[1])

    def _hear_faults(self) -> None:
        for index, fault in self._faults.items():
            for update in fault.updates():
                self._unsent.faults.append((index, update))
                self._is_urgent = True

    def _forget_processes(self) -> None:
        for one in self._watched.values():
            self._close_pidfd(one)
        self._watched, self._ranks = {}, []

    def _close_pidfd(self, one: _Watched) -> None:
        if one.pidfd is not None:
            self._unregister(one.pidfd)
            os.close(one.pidfd)
            one.pidfd = None

    def _unregister(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)


def _describe(process: RankProcess) -> FoundProcess:
    on_gpu, env = False, {}
    with contextlib.suppress(OSError, psutil.Error):
        on_gpu = b" /dev/nvidia" in Path(f"/proc/{process.pid}/maps").read_bytes()
        env = without_secrets(psutil.Process(process.pid).environ())
    return FoundProcess(process=process, on_gpu=on_gpu, env=env)

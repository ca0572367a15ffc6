"""The fork server: imports torch once, never asks for a GPU, and is the parent of a node's ranks.

Only it signals and reaps them, so a process id is never used after it could have been reused.
It also adopts whatever they start and leave behind, and ends that when the last of them has gone.
"""

import contextlib
import gc
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from typing import Any, NoReturn

from stress import wire
from stress.machine.processes import adopt_orphans, descendants, send_signal, signal_on_parent_death
from stress.targets.synthetic.rank.job import Job
from stress.targets.synthetic.rank.preload import may_use_a_gpu, warm_gpu_libraries

# How long killed processes are given to let go of their memory.
_EXIT_S, _LOOK_S = 4.0, 0.005


class Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._pids: dict[int, int] = {}
        self._gpu_jobs = 0
        self._ending = False
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> None:
        adopt_orphans()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        try:
            wire.send(self._channel, ["ready", os.getpid()])
            while self._serve_once():
                pass
        finally:
            _end_descendants()

    def _serve_once(self) -> bool:
        ready, _, _ = select.select([self._channel.fileno(), self._wake_read], [], [])
        if self._wake_read in ready:
            os.read(self._wake_read, 4096)
            self._reap()
        if self._channel.fileno() not in ready:
            return True
        message, fds = wire.receive(self._channel)
        if message:
            handlers: dict[str, Any] = {
                "load": self._load,
                "fork": self._fork,
                "signal": self._pass_on,
            }
            handlers[message[0]](*message[1:], *fds)
        return bool(message)

    def _load(self, fd: int) -> None:
        from stress.targets.synthetic.rank.recipe import Recipe

        with os.fdopen(fd, "rb") as file:
            file.seek(0)
            self._job: Job = pickle.load(file)
        self._ending = False
        # Made once, so that the ranks share its pages.
        self._recipe = Recipe(self._job.scenario)
        if may_use_a_gpu(self._job.scenario.backend_info.needs_gpu):
            # Triton asks for no GPU until a kernel is launched. If it is missing, a rank says so.
            with contextlib.suppress(ImportError):
                import stress.targets.synthetic.rank.device_work  # noqa: F401
            self._gpu_jobs += 1
            # It takes as long as two ranks' starts, so a single run is better off without.
            if self._gpu_jobs == 2:
                warm_gpu_libraries()
                gc.freeze()

    def _fork(self, rank: int, *fds: int) -> None:
        server = os.getpid()
        pid = os.fork()
        if not pid:
            self._become_rank(server, rank, list(fds))
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self._pids[rank] = pid
        for fd in fds:
            os.close(fd)
        wire.send(self._channel, ["forked", rank, pid])

    def _become_rank(self, server: int, rank: int, fds: list[int]) -> None:
        from stress.targets.synthetic.rank.main import main

        try:
            signal_on_parent_death(signal.SIGKILL)
            # A group of its own, so that the compilers that it starts end with it.
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            self._channel.close()
            for fd in fds:
                os.set_inheritable(fd, False)
            if os.getppid() == server:
                main(self._job, self._recipe, rank, fds)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _pass_on(self, rank: int, number: int) -> None:
        self._ending |= number == signal.SIGKILL
        self._signal(rank, number)

    def _signal(self, rank: int, number: int) -> None:
        if rank in self._pids:
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if number == signal.SIGKILL else os.kill)(self._pids[rank], number)

    def _reap(self) -> None:
        ranks = {pid: rank for rank, pid in self._pids.items()}
        # Looked at first and reaped after, so that its group's id is still ours to signal.
        while pid := _ended_child():
            if (rank := ranks.pop(pid, None)) is None:
                os.waitpid(pid, 0)
                continue
            self._signal(rank, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            del self._pids[rank]
            # A helper may serve all ranks, so it stays until the last has gone. The news of a
            # death must not wait for it, but the end of a run must.
            if not self._pids and self._ending:
                _end_descendants()
            wire.send(self._channel, ["exited", rank, code])
            if not self._pids:
                _end_descendants()


def _ended_child() -> int | None:
    """The id of one that has yet to be reaped."""
    with contextlib.suppress(ChildProcessError):
        if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_pid
    return None


def _end_descendants() -> None:
    """Orphans come to this process, so it has no descendant once it has no child."""
    end_s = time.monotonic() + _EXIT_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < end_s:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                send_signal(descendants(os.getpid()), signal.SIGKILL)
                time.sleep(_LOOK_S)


def serve(fd: int) -> NoReturn:
    # A server that was stopped along with its node must wake to see that its agent is gone.
    signal_on_parent_death(signal.SIGCONT)
    # Ray blocks some signals in its processes, and a mask outlives exec.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _preload()
    with contextlib.suppress(ConnectionError, SystemExit):
        Server(socket.socket(fileno=fd)).serve()
    os._exit(0)


def fork_servers(listener_fd: int) -> NoReturn:
    """Fork a server for each agent that asks, so that one import of torch serves a whole host."""
    signal_on_parent_death(signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # If it fails, each server tries again and tells its own agent why.
    with contextlib.suppress(Exception):
        _preload()
    listener = socket.socket(fileno=listener_fd)
    while True:
        with listener.accept()[0] as request:
            _, fds = wire.receive(request)
        if fds and not os.fork():
            listener.close()
            channel_fd, output_fd = fds
            os.setsid()
            for stream in (1, 2):
                os.dup2(output_fd, stream)
            os.close(output_fd)
            serve(channel_fd)
        for fd in fds:
            os.close(fd)


def _preload() -> None:
    gc.disable()
    import stress.targets.synthetic.rank.main  # noqa: F401

    # The collector would otherwise write to every shared page in every rank.
    gc.freeze()
    gc.enable()

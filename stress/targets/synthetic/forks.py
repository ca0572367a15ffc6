"""The agent's end of a fork server."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import stress
from stress import wire
from stress.memfd import memfd_create
from stress.targets.reports import Launch
from stress.targets.synthetic.pipes import LinePipe
from stress.targets.synthetic.rank.job import Job

# The scenario's PYTHONPATH comes first, then the agent's path. But this package is always the
# agent's own copy, whatever other one is installed.
_BOOT = """import importlib.util, json, sys
sys.path[:] = [*filter(None, sys.path), *json.loads(sys.argv[2])]
spec = importlib.util.spec_from_file_location("stress", sys.argv[4])
sys.modules["stress"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["stress"])
import stress.targets.synthetic.rank.fork_server as server
getattr(server, sys.argv[3])(int(sys.argv[1]))"""
# Each would start a pool of threads, which does not survive a fork.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_EXIT_S = 5.0


class ForkServer:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.ready = self.gone = False
        self.pid: int | None = None
        self.output = LinePipe()
        self.last_words: list[str] = []
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            fds = [theirs.fileno(), self.output.child_fd]
            self._process = None if _ask_factory(launch, fds) else _spawn(launch, "serve", *fds)

    def load(self, job: Job) -> None:
        with os.fdopen(memfd_create("epstress-job"), "wb") as file:
            pickle.dump(job, file)
            file.flush()
            self.send(["load"], [file.fileno()])

    def send(self, message: Sequence[Any], fds: Sequence[int] = ()) -> None:
        # If the server has died, `receive` says so.
        with contextlib.suppress(ConnectionError):
            wire.send(self.channel, message, fds)

    def receive(self) -> list[Any]:
        message, _ = wire.receive(self.channel)
        if message[:1] == ["ready"]:
            self.ready, self.pid = True, message[1]
        self.gone |= not message
        return message

    def listen(self) -> None:
        self.last_words = [*self.last_words, *self.output.read()][-20:]

    def close(self) -> None:
        """The server kills and reaps its ranks when it sees this."""
        self.channel.close()
        self.output.close()
        if self._process is not None:
            try:
                self._process.wait(_EXIT_S if self.ready else 0)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()


class ForkServerFactory:
    """With embedded Ray: imports torch while Ray starts, and then forks every node's server."""

    def __init__(self, launch: Launch, path: Path) -> None:
        self.launch, self.path = launch, str(path)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(self.path)
            listener.listen(socket.SOMAXCONN)
            self._process = _spawn(launch, "fork_servers", listener.fileno(), subprocess.DEVNULL)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _ask_factory(launch: Launch, fds: list[int]) -> bool:
    if launch.factory is None:
        return False
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as request:
        try:
            request.connect(launch.factory)
            wire.send(request, ["serve"], fds)
        except OSError:
            return False
    return True


def _spawn(launch: Launch, role: str, fd: int, output_fd: int) -> "subprocess.Popen[bytes]":
    base = os.environ if launch.base_env is None else launch.base_env
    path = json.dumps([entry for entry in launch.path or sys.path if entry])
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, str(fd), path, role, stress.__file__],
        env={**_ONE_THREAD, **launch.defaults, **base, **launch.env},
        cwd=launch.folder,
        stdin=subprocess.DEVNULL,
        stdout=output_fd,
        stderr=output_fd,
        pass_fds=[fd],
        # A Ctrl-C is for the driver alone, which then ends the ranks in order.
        start_new_session=True,
    )

"""The user's command on one node, with every process that it starts."""

import codecs
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from stress.errors import CannotStart
from stress.machine.janitor import IN_ORDER, OWNER_VARIABLE, marked_processes
from stress.targets.reports import Launch
from stress.targets.server.janitor import SERVER_VARIABLE
from stress.targets.server.plugin.link import PluginLink
from stress.targets.server.shared_files import SharedFiles
from stress.targets.server_reports import ServerJob

_DEFAULTS = {
    # vLLM would report its usage.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # A rank's title would overwrite the variable by which its janitor knows it.
    "SPT_NOENV": "1",
    # What a process printed before it died must be in the log before its death is.
    "PYTHONUNBUFFERED": "1",
}
_PORT = re.compile(r"\s--port[ =](\d{1,5})(?=\s|$)")
_READ_BYTES = 2**20
_END_S = 10.0


class ServerCommand:
    def __init__(self, launch: Launch, job: ServerJob) -> None:
        self._folder = folder = Path(tempfile.mkdtemp(prefix="epstress-server-"))
        self._files = SharedFiles(folder)
        self._files.begin()
        self._janitor = _start_janitor(folder)
        inherited = os.environ if launch.base_env is None else launch.base_env
        env = {**_DEFAULTS, **launch.defaults, **inherited, **launch.env, **job.variables}
        self.plugin = PluginLink(folder) if job.plugin else None
        env |= self.plugin.offer(env) if self.plugin else {}
        self.output, theirs = os.pipe2(os.O_CLOEXEC)
        os.set_blocking(self.output, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Ray blocks some signals in its processes, and a mask outlives exec.
        mask = signal.pthread_sigmask(signal.SIG_SETMASK, [])
        try:
            self._shell = subprocess.Popen(
                # The outer shell keeps the variable, even if the command clears its environment.
                ["bash", "-c", 'bash -c "$0"; exit $?', job.command],
                env={**env, SERVER_VARIABLE: str(folder)},
                cwd=launch.folder,
                stdin=subprocess.DEVNULL,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,
            )
        except OSError as error:
            self._janitor.communicate(IN_ORDER)
            os.close(self.output)
            raise CannotStart(f"the server's command cannot be run: {error}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)

    @property
    def exit_code(self) -> int | None:
        return self._shell.poll()

    def read(self) -> str | None:
        """What it has printed since the last call. None once no process can print any more."""
        try:
            data = os.read(self.output, _READ_BYTES)
        except BlockingIOError:
            return ""
        return self._decoder.decode(data) if data else None

    def pids(self) -> list[int]:
        """Its living processes. Their shared memory is noted, since they may die at any time."""
        found = marked_processes(SERVER_VARIABLE, str(self._folder))
        pids = [process.pid for process in found if process.state != "Z"]
        self._files.note(pids)
        return pids

    def listener(self, port: int | None, default_port: int) -> tuple[int, str, int] | None:
        """The process id, address and port of its API, once that listens.

        Only its own sockets count, so that another server on that port is never tested instead.
        """
        pids = self.pids()
        if port is None:
            named = (_PORT.search(f" {title_of(pid)}") for pid in pids)
            ports = {int(found[1]) for found in named if found}
            port = min(ports, default=default_port)
        sockets = psutil.net_connections("tcp")
        listeners = [
            s for s in sockets if s.status == "LISTEN" and s.laddr and s.laddr.port == port
        ]
        ours = [one for one in listeners if one.pid in pids]
        if not ours or not ours[0].laddr or not ours[0].pid:
            return None
        if any(one not in ours and one.laddr == ours[0].laddr for one in listeners):
            raise CannotStart(f"another program also listens on the server's port, {port}")
        return ours[0].pid, ours[0].laddr.ip, port

    def leftovers(self) -> list[str]:
        processes = [f"{title_of(pid)[:60]} (pid {pid})" for pid in self.pids()]
        return processes + [str(path) for path in self._files.left()]

    def kill(self) -> None:
        """Have the janitor end it all, and do not wait."""
        assert self._janitor.stdin is not None
        with contextlib.suppress(OSError, ValueError), self._janitor.stdin as orders:
            orders.write(IN_ORDER)

    def close(self) -> None:
        self.kill()
        # The janitor is no child of ours, so the end of its output is all that shows its end.
        assert self._janitor.stdout is not None
        with self._janitor.stdout as output:
            output.read()
        self._janitor.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._shell.wait(_END_S)
        os.close(self.output)


def title_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(" ".join(psutil.Process(pid).cmdline()).split())
    return ""


def _start_janitor(folder: Path) -> "subprocess.Popen[bytes]":
    # Embedded Ray's own janitor must not take this one away before it has finished.
    env = {name: value for name, value in os.environ.items() if name != OWNER_VARIABLE}
    return subprocess.Popen(
        [sys.executable, "-m", "stress.targets.server.janitor", str(folder)],
        env={**env, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        bufsize=0,
    )

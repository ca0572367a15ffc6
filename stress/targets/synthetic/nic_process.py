"""Starts the soft NIC beside node 0's agent, asks it questions, and ends it."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Pipe
from pathlib import Path

import stress
from stress.scenario.schema import Scenario
from stress.softnic.process import Question, Status
from stress.targets.reports import Launch

_BOOT = "import sys; from stress.softnic.process import main; main(*map(int, sys.argv[1:]))"
_ANSWER_S, _EXIT_S = 2.0, 5.0


class NicProcess:
    def __init__(self, scenario: Scenario, socket_name: str, launch: Launch) -> None:
        """It gets the ranks' environment, so it finds the GPU and the compiler that they do."""
        self._lock = threading.Lock()
        self._unanswered = 0
        self._last_status: Status | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        base = os.environ if launch.base_env is None else launch.base_env
        path = [str(Path(stress.__file__).parents[1]), *filter(None, launch.path or sys.path)]
        env = {"OPENBLAS_NUM_THREADS": "1", **base, **launch.env}
        # The socket has no file, so it cannot be left behind.
        with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"\0{socket_name}")
            listener.listen(socket.SOMAXCONN)
            fds = [theirs.fileno(), listener.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, fds)],
                env={**env, "PYTHONPATH": os.pathsep.join(path)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=fds,
                start_new_session=True,
            )
        self._connection.send(scenario)

    def ask(self, question: Question) -> Status | None:
        """None if it is busy, as while it compiles, or is stopped."""
        with self._lock:
            if self._last_status is None:
                try:
                    return self._answer_to(question)
                except (EOFError, OSError):
                    self._last_status = Status(problem=self._why_gone())
            return self._last_status

    def close(self) -> None:
        """Returns once it has let go of the GPU's memory."""
        self._process.kill()
        self._exit_code()
        with self._lock:
            self._last_status = Status(problem="the run has ended")
            self._connection.close()
            self._output.close()

    def _answer_to(self, question: Question) -> Status | None:
        # One that has ended may have left its reason to be read.
        if self._process.poll() is None:
            self._connection.send(question)
        self._unanswered += 1
        while self._connection.poll(_ANSWER_S):
            status: Status = self._connection.recv()
            self._unanswered -= 1
            if status.problem is not None:
                self._last_status = status
            if status.problem is not None or not self._unanswered:
                return status
        return None

    def _exit_code(self) -> int | None:
        try:
            return self._process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            return None

    def _why_gone(self) -> str:
        code = self._exit_code()
        how = f"was killed by signal {-code}" if code and code < 0 else f"exited with code {code}"
        self._output.seek(0)
        last_words = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"its process {how}", *last_words])

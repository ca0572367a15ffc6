"""Runs on the lab's head: `epstress submit` behind a relay that can drop its connections."""

import contextlib
import signal
import socket
import subprocess
import threading

from stress.lab.nodes import JOBS_PORT
from tests.lab.harness import EPSTRESS


class Relay:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self.is_up = True
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            if not self.is_up:
                near.close()
                continue
            far = socket.create_connection(("127.0.0.1", JOBS_PORT))
            self._sockets += [near, far]
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


class Submitter:
    def __init__(self, *words):
        self.relay, self._log = Relay(), []
        self._process = subprocess.Popen(
            [*EPSTRESS, "submit", "--address", self.relay.address, "--json", "--", *words],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def wait_for(self, words):
        for line in self._process.stderr:
            self._log.append(line)
            if words in line:
                return
        raise AssertionError(f"no {words!r} in {''.join(self._log)}")

    def press_ctrl_c(self):
        """Returns the exit code, the standard output and the log."""
        self._process.send_signal(signal.SIGINT)
        log = "".join(self._log) + self._process.stderr.read()
        stdout = self._process.stdout.read()
        return self._process.wait(), stdout, log


def rules_of_the_switch():
    listing = [
        "nsenter",
        "--target=1",
        "--net",
        "sh",
        "-c",
        "PATH=$PATH:/usr/sbin nft list ruleset",
    ]
    return subprocess.run(listing, capture_output=True, check=True).stdout

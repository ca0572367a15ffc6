"""The part of the lab that stays outside: makes the namespaces and waits for them to end."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from stress.errors import BadInput, CannotStart
from stress.faults.actions.lab import LabRequest
from stress.lab import tools
from stress.lab.nodes import require_jobs_api, search_path

RELAYED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
NAMESPACES = ("--net", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc")


def shell_exit_code(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def run_in_lab(nodes: int, faults: list[LabRequest], command: list[str]) -> int:
    """Run `command` on the head of a new lab, and return its exit code once the lab is gone."""
    _check(command)
    unshare = [tools.find("unshare"), *_namespace_options()]
    # The supervisor reads signals from this pipe, and its end tells it that we were killed.
    theirs, ours = os.pipe()
    supervisor = [sys.executable, "-m", "stress.lab.supervisor", str(theirs), str(nodes)]
    supervisor.append(json.dumps([asdict(fault) for fault in faults]))

    def relay(number: int, _: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(ours, bytes([number]))

    # `unshare` inherits the mask, so that Ctrl-C does not end the lab under the command's feet.
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)
    try:
        lab = subprocess.Popen([*unshare, *supervisor, *command], pass_fds=[theirs])
        os.close(theirs)
        for number in RELAYED_SIGNALS:
            # Under nohup, an ignored signal stays ignored.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, relay)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
    return shell_exit_code(lab.wait())


def _check(command: list[str]) -> None:
    if shutil.which(command[0], path=search_path()) is None:
        raise BadInput(f"'{command[0]}' is not a command that can be run here.")
    if sys.platform != "linux":
        raise CannotStart("the lab is made of Linux namespaces, and this is not Linux")
    for hidden in ("/run", "/dev/shm"):
        if Path.cwd().is_relative_to(hidden):
            raise BadInput(f"the lab has a {hidden} of its own. Start it from another folder.")
    for program in tools.PACKAGES:
        tools.find(program)
    require_jobs_api()


def _namespace_options() -> list[str]:
    """Root needs no user namespace, unless it lacks privileges, as it does in a container."""
    unprivileged = ["--map-root-user", *NAMESPACES]
    if os.geteuid() == 0:
        with contextlib.suppress(CannotStart):
            tools.call("unshare", *NAMESPACES, "true")
            return list(NAMESPACES)
    try:
        tools.call("unshare", *unprivileged, "true")
    except CannotStart as error:
        raise CannotStart(
            f"this machine does not let us make namespaces: {error}\n"
            "Run the lab as root or in a privileged container, or allow user namespaces."
        ) from None
    return unprivileged

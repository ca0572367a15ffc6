"""What runs inside the lab's namespaces: builds the cluster, runs the command, and exits.

There is no tear-down. When process 1 of the namespace exits, the kernel kills the rest, and the
networks, rules and memory file systems go with their last process.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import NoReturn

from stress.errors import CannotStart
from stress.faults.actions.lab import LAB_NODE_VARIABLE, LabLease, LabRequest
from stress.kinds import ExitCode
from stress.lab import leases, wiring
from stress.lab.entry import RELAYED_SIGNALS, shell_exit_code
from stress.lab.nodes import HEAD, Nodes

# How long the command has to end in order after SIGTERM or SIGHUP.
GRACE_S = 10.0
SAME_SIGNAL_S = 0.1


class _Relay:
    """Passes on the signals that `epstress lab` received, and ends the lab if that has died."""

    def __init__(self, lifeline: int) -> None:
        self.command: subprocess.Popen[bytes] | None = None
        self._lifeline = lifeline
        self._seen_s: dict[int, float] = {}
        for number in RELAYED_SIGNALS:
            signal.signal(number, lambda got, _: self._seen_s.update({got: time.monotonic()}))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self) -> NoReturn:
        while received := os.read(self._lifeline, 1):
            number, received_s = received[0], time.monotonic()
            if self.command is None:
                os._exit(128 + number)
            # A signal to the whole process group, as Ctrl-C is, has reached the command already.
            time.sleep(SAME_SIGNAL_S)
            if self._seen_s.pop(number, -1.0) < received_s - 1.0:
                self.command.send_signal(number)
            if number in (signal.SIGTERM, signal.SIGHUP):
                threading.Timer(GRACE_S, os._exit, [128 + number]).start()
        os._exit(ExitCode.INCONCLUSIVE)


def _supervise(lifeline: int, count: int, faults: list[LabRequest], command: list[str]) -> int:
    started_s = time.monotonic()
    relay = _Relay(lifeline)
    try:
        wiring.mount_private_folders(count)
        wiring.connect(count)
        leases.serve(count)
        nodes = Nodes(count)
        nodes.start()
        os.environ[LAB_NODE_VARIABLE] = str(HEAD)
        standing = [LabLease(fault) for fault in faults]
    except CannotStart as error:
        print(f"cannot start: {error}", file=sys.stderr)
        return ExitCode.INCONCLUSIVE
    took_s = time.monotonic() - started_s
    broken = f", {len(standing)} standing fault(s)" if standing else ""
    print(f"lab: {count} node(s) on one machine{broken}, up in {took_s:.0f} s", file=sys.stderr)
    environment = nodes.environment(HEAD) | nodes.addresses()
    relay.command = subprocess.Popen(wiring.on_node(HEAD, command), env=environment)
    return shell_exit_code(relay.command.wait())


def main() -> NoReturn:
    if os.getpid() != 1:
        sys.exit("This is a part of `epstress lab`, and runs only in the namespaces that it makes.")
    lifeline, count, listed, *command = sys.argv[1:]
    faults = [LabRequest(**fields) for fields in json.loads(listed)]
    supervisor = os.fork()
    if supervisor == 0:
        try:
            os._exit(_supervise(int(lifeline), int(count), faults, command))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(ExitCode.BUG)
    # Process 1 only reaps, since waiting for any child would steal the supervisor's own.
    while True:
        pid, status = os.wait()
        if pid == supervisor:
            os._exit(shell_exit_code(os.waitstatus_to_exitcode(status)))


if __name__ == "__main__":
    main()

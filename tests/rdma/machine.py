"""A virtual machine with three soft-RoCE nodes, and no network.

The product's code for a node runs in the machine. Its driver runs here, and calls the nodes through
a serial port in place of Ray, which is too slow to start under emulation.

The machine's clock counts instructions, and skips the time in which it is idle. So the guest
measures the same rates and meets the same deadlines, however slow or busy this host is.
"""

import contextlib
import pickle
import socket
import subprocess
import sys
import warnings
from pathlib import Path

from tests.rdma import guest

CHECKOUT = Path(__file__).parents[2]
IMAGES = CHECKOUT / "build/rdma"
# Only a machine that hangs takes this long to answer.
PATIENCE_S = 600
# A kernel that crashes or locks up ends the machine, so that nobody waits for it.
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 oops=panic softlockup_panic=1 mitigations=off"


class MachineLost(Exception):
    pass


class Machine:
    def __init__(self, console):
        # More variables for some of the nodes.
        self.env = {}
        self._console = console
        # Each change's script, and the one that undoes it.
        self._changes = []
        self._running = contextlib.ExitStack()
        self._has_crashed = False

    def start(self):
        ours, theirs = socket.socketpair()
        ours.settimeout(PATIENCE_S)
        start = f"/usr/bin/env -C {CHECKOUT} {sys.executable} -m tests.rdma"
        options = {
            "accel": "tcg",
            "icount": "shift=3,sleep=off",
            "m": "768",
            "nic": "none",
            "display": "none",
            "kernel": IMAGES / "vmlinuz",
            "initrd": IMAGES / "initrd",
            "append": f'{KERNEL_OPTIONS} GUEST_COMMAND="{start}"',
            "serial": f"file:{self._console}",
            "virtfs": "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            "chardev": f"socket,id=driver,fd={theirs.fileno()}",
        }
        command = [
            *("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", "-nodefaults", "-no-reboot"),
            *(word for name, value in options.items() for word in (f"-{name}", value)),
            *("-device", "virtio-serial", "-device", "virtserialport,chardev=driver"),
        ]
        self._socket = self._running.enter_context(ours)
        self._answers = self._running.enter_context(ours.makefile("rb"))
        with theirs:
            qemu = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._running.callback(self._running.enter_context(qemu).kill)
        assert self._answer() == "ready"
        for script, _ in self._changes:
            self.run(guest.shell, script)

    def close(self):
        self._running.close()

    def run(self, function, *values):
        """Soft-RoCE has bugs of its own, so one crash of the kernel is only a warning."""
        try:
            self._socket.sendall(pickle.dumps((function, values)))
            return self._answer()
        except MachineLost as error:
            # The kernel also panics when its first process, which is ours, raises.
            is_ours = "Kernel panic" not in str(error) or "Attempted to kill init" in str(error)
            if is_ours or self._has_crashed:
                raise
            warnings.warn(f"The guest's kernel crashed, and is restarted. {error}", stacklevel=1)
        self._has_crashed = True
        self.close()
        self.start()
        return self.run(function, *values)

    def call(self, function, arguments):
        """On each node that `arguments` names."""
        return self.run(guest.on_nodes, function, arguments, self.env)

    def change(self, script, undo):
        """Until `restore`."""
        self.run(guest.shell, script)
        self._changes.append((script, undo))

    def spoil(self, source, target, netem, match=""):
        """The switch does this to the packets from one node to another."""
        port = f"dev port{target}"
        packets = f"match ip src 10.0.0.{source + 1} {match}"
        self.change(
            f"""tc qdisc add {port} root handle 1: prio bands 4
            tc qdisc add {port} parent 1:4 netem {netem}
            tc filter add {port} parent 1: protocol ip u32 {packets} flowid 1:4""",
            undo=f"tc qdisc del {port} root",
        )

    def restore(self):
        self.env = {}
        while self._changes:
            self.run(guest.shell, self._changes[-1][1])
            self._changes.pop()

    def _answer(self):
        try:
            return pickle.load(self._answers)
        except (EOFError, OSError) as error:
            said = self._console.read_text(errors="replace")[-16000:]
            raise MachineLost(f"The machine did not answer. Its console ends:\n{said}") from error

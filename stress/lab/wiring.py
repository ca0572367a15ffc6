"""The lab's networks. Runs in the supervisor's namespace, which is the switch.

node0 ... nodeN    control0 ---- bridge `control`    Ray, the Jobs API, heartbeats
                   data0    ---- bridge `data`       the ranks' traffic; faults act here

The switch has no address and no node has a default route, so nothing can leave.
"""

import os
from pathlib import Path

from stress.faults.actions.lab import LAB_FOLDER
from stress.lab.tools import call, find

CONTROL_INTERFACE = "control0"
DATA_INTERFACE = "data0"
MAX_NODES = 16
DATA_MTU = 9000
# TCP stands in for a fabric here. By default it would answer a 2 s outage with up to 2 s more of
# silence, and BBR would pause every ten seconds. A kernel that lacks a setting keeps its default.
TCP_SETTINGS = {
    "tcp_rto_max_ms": 1000,
    "tcp_retries2": 255,
    "tcp_thin_linear_timeouts": 1,
    "tcp_congestion_control": "reno",
    "tcp_no_metrics_save": 1,
}


def hostname(node: int) -> str:
    return f"node{node}"


def control_address(node: int) -> str:
    return f"10.77.0.{node + 1}"


def data_address(node: int) -> str:
    return f"10.78.0.{node + 1}"


def data_port(node: int) -> str:
    """The switch's end of the node's data cable."""
    return f"data-{node}"


def on_node(node: int, command: list[str]) -> list[str]:
    """`command`, wrapped to run with the node's network and hostname. The process id is kept."""
    name = hostname(node)
    rename = "import os, socket, sys; socket.sethostname(sys.argv[1])"
    # Python ignores these two, and a command would inherit that.
    restore = "import signal as s; [s.signal(n, s.SIG_DFL) for n in (s.SIGPIPE, s.SIGXFSZ)]"
    start = f"{rename}; {restore}; os.execvp(sys.argv[2], sys.argv[2:])"
    enter = [find("ip"), "netns", "exec", name, find("unshare"), "--uts"]
    return [*enter, os.path.realpath("/proc/self/exe"), "-ISc", start, name, *command]


def processes_on(node: int) -> list[int]:
    """Every live process in the node's network namespace."""
    return [int(pid) for pid in call("ip", "netns", "pids", hostname(node)).split()]


def mount_private_folders(nodes: int) -> None:
    """Keep the lab's files in memory, where they vanish with it, and make its names resolve."""
    for folder in ("/run", "/dev/shm"):
        call("mount", "-n", "-t", "tmpfs", "epstress-lab", folder)
    LAB_FOLDER.mkdir()
    hosts = LAB_FOLDER / "hosts"
    names = [f"{control_address(node)} {hostname(node)}\n" for node in range(nodes)]
    hosts.write_text("".join(["127.0.0.1 localhost\n", *names]))
    if Path("/etc/hosts").exists():
        call("mount", "-n", "--bind", str(hosts), "/etc/hosts")


def connect(nodes: int) -> None:
    switch = [f"link add {name} type bridge" for name in ("control", "data")]
    for node in range(nodes):
        name = hostname(node)
        # One packet at a time, as on a wire: loss and rates would otherwise act on 64 KB bursts.
        size = f"mtu {DATA_MTU} gso_max_segs 1"
        switch += [
            f"netns add {name}",
            f"link add control-{node} type veth peer name {CONTROL_INTERFACE} netns {name}",
            f"link add {data_port(node)} {size} type veth "
            f"peer name {DATA_INTERFACE} {size} netns {name}",
            f"link set control-{node} master control up",
            f"link set {data_port(node)} master data up",
        ]
    switch += [f"link set {name} up" for name in ("control", "data")]
    _set_kernel("", {"ipv6/conf/default/disable_ipv6": 1})
    call("ip", "-batch", "-", script="\n".join(switch))
    for node in range(nodes):
        _configure(node)


def _configure(node: int) -> None:
    # With IPv6 off, each interface has one address, and a library that is given its name uses it.
    settings: dict[str, object] = {f"ipv4/{name}": value for name, value in TCP_SETTINGS.items()}
    for interface in (CONTROL_INTERFACE, DATA_INTERFACE):
        settings[f"ipv6/conf/{interface}/disable_ipv6"] = 1
    _set_kernel(hostname(node), settings)
    script = [
        f"address add {control_address(node)}/24 dev {CONTROL_INTERFACE}",
        f"address add {data_address(node)}/24 dev {DATA_INTERFACE}",
        *(f"link set {name} up" for name in ("lo", CONTROL_INTERFACE, DATA_INTERFACE)),
    ]
    call("ip", "-netns", hostname(node), "-batch", "-", script="\n".join(script))


def _set_kernel(namespace: str, settings: dict[str, object]) -> None:
    """Write those of /proc/sys/net that exist. They belong to the namespace, not the machine."""
    lines = [f"echo {value} > /proc/sys/net/{name}" for name, value in settings.items()]
    enter = ["ip", "netns", "exec", namespace] if namespace else ["unshare"]
    call(*enter, "/bin/sh", script="\n".join([*lines, "true"]))

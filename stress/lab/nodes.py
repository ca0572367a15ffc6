"""Ray on the lab's nodes: starting it, and starting a node again after it was killed."""

import contextlib
import importlib.util
import os
import secrets
import signal
import site
import subprocess
import sys
import threading
import time
from pathlib import Path

from stress.errors import CannotStart
from stress.faults.actions.lab import LAB_FOLDER, LAB_NODE_VARIABLE
from stress.lab import wiring

HEAD = 0
GCS_PORT = 6379
JOBS_PORT = 8265
OBJECT_STORE_BYTES = 100 * 2**20
START_DEADLINE_S = 180.0
BOOT_ATTEMPTS = 3
WATCH_PERIOD_S = 0.25
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_AUTH_MODE": "token",
    # Every node sees all of this machine's cores, and would start an idle worker for each.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # Ray gives up on a node after five failed checks. These leave its minute for a silent node as
    # it is, and let it forget a killed one before the lab has started that node again.
    "RAY_health_check_period_ms": "200",
    "RAY_health_check_timeout_ms": "12000",
}
# They describe the machine's own network or another cluster.
FOREIGN_VARIABLES = {
    *("http_proxy", "https_proxy", "all_proxy", "grpc_proxy"),
    *("gloo_socket_ifname", "nccl_socket_ifname"),
    *("ray_address", "ray_api_server_address", "ray_auth_token_path"),
    "ray_enable_windows_or_osx_cluster",
}


def require_jobs_api() -> None:
    if not all(importlib.util.find_spec(name) for name in ("ray", "aiohttp", "aiohttp_cors")):
        raise CannotStart("the lab needs Ray's Jobs API: pip install 'ray[default]'")


def share_of_gpus(gpus: list[str], node: int, nodes: int) -> list[str]:
    """Nodes get equal shares. With fewer GPUs than nodes, they take turns at one each."""
    each = max(1, len(gpus) // nodes)
    first = node * each % max(1, len(gpus))
    return gpus[first : first + each]


def _machine_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name]
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


class Nodes:
    def __init__(self, count: int) -> None:
        self.count = count
        self._token = secrets.token_hex(32)
        self._home = _make_ray_home()

    def environment(self, node: int) -> dict[str, str]:
        """What the user's command and all of Ray's processes on a node are given."""
        env = {k: v for k, v in os.environ.items() if k.lower() not in FOREIGN_VARIABLES}
        env |= RAY_SETTINGS
        env |= {
            LAB_NODE_VARIABLE: str(node),
            "EPSTRESS_DATA_INTERFACE": wiring.DATA_INTERFACE,
            "RAY_AUTH_TOKEN": self._token,
            "RAY_TMPDIR": str(_folder(node)),
            "PATH": search_path(),
        }
        if gpus := share_of_gpus(_machine_gpus(), node, self.count):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return env

    def addresses(self) -> dict[str, str]:
        return {
            "RAY_ADDRESS": f"{wiring.control_address(HEAD)}:{GCS_PORT}",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{JOBS_PORT}",
        }

    def start(self) -> None:
        """Return when every node has joined and the Jobs API is up."""
        # Workers wait for the head by themselves, so all can start at once.
        starting = [self._boot(node) for node in range(self.count)]
        _await_boot(HEAD, starting[HEAD])
        for node in range(HEAD + 1, self.count):
            self._join(node, starting[node])
        for node in range(HEAD + 1, self.count):
            threading.Thread(target=self._keep, args=(node,), daemon=True).start()

    def _join(self, node: int, process: subprocess.Popen[bytes]) -> None:
        """Ray gives a raylet a fixed 30 s to register, which a busy machine can overrun."""
        for _ in range(BOOT_ATTEMPTS - 1):
            with contextlib.suppress(CannotStart):
                _await_boot(node, process)
                return
            signal_all(node, signal.SIGKILL)
            process.wait()
            process = self._boot(node)
        _await_boot(node, process)

    def _boot(self, node: int) -> subprocess.Popen[bytes]:
        folder = _folder(node)
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "ray.scripts.scripts", "start"]
        if node == HEAD:
            command += ["--head", f"--port={GCS_PORT}", "--disable-usage-stats"]
            command += ["--include-dashboard=true", f"--dashboard-port={JOBS_PORT}"]
        else:
            command += [f"--address={self.addresses()['RAY_ADDRESS']}"]
        command += [
            f"--node-ip-address={wiring.control_address(node)}",
            f"--temp-dir={folder / 'ray'}",
            f"--object-store-memory={OBJECT_STORE_BYTES}",
        ]
        home = {"HOME": str(self._home), "PYTHONUSERBASE": site.getuserbase()}
        with (folder / "start.log").open("wb") as log:
            return subprocess.Popen(
                wiring.on_node(node, command),
                env=self.environment(node) | home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _keep(self, node: int) -> None:
        """Start the node again whenever its raylet dies, so that one lab serves many runs."""
        while True:
            raylets = [pid for pid in wiring.processes_on(node) if _name(pid) == "raylet"]
            while raylets and _name(raylets[0]) == "raylet":
                time.sleep(WATCH_PERIOD_S)
            signal_all(node, signal.SIGKILL)
            try:
                self._join(node, self._boot(node))
            except CannotStart as error:
                print(f"lab: {error}\nlab: it stays down.", file=sys.stderr)
                return


def search_path() -> str:
    """PATH, such that `python`, `ray` and `epstress` are those of this installation."""
    return os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])


def signal_all(node: int, number: signal.Signals) -> None:
    """Signal every process on a node, also one that was forked in the meantime."""
    done: set[int] = set()
    for _ in range(10):
        fresh = set(wiring.processes_on(node)) - done
        if not fresh:
            return
        # Oldest first: a parent must not get the chance to report its children's fate.
        for pid in sorted(fresh):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        done |= fresh


def _name(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text().strip()
    except OSError:
        return ""


def _folder(node: int) -> Path:
    return LAB_FOLDER / wiring.hostname(node)


def _await_boot(node: int, process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(START_DEADLINE_S)
    if process.returncode != 0:
        what = f"in {START_DEADLINE_S:g} s" if process.returncode is None else "and said"
        log = (_folder(node) / "start.log").read_text(errors="replace")
        raise CannotStart(f"Ray did not start on {wiring.hostname(node)} {what}:\n{log[-2000:]}")


def _make_ray_home() -> Path:
    """The user's home by way of links, plus the file that keeps Ray from asking for cloud metadata.

    Jobs inherit it, so their caches and credentials are where they expect them.
    """
    home = LAB_FOLDER / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    with contextlib.suppress(OSError, RuntimeError):
        for entry in Path.home().iterdir():
            if entry.name not in ("ray_bootstrap_config.yaml", ".ray"):
                (home / entry.name).symlink_to(entry)
    return home

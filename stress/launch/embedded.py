"""A Ray of our own that listens on loopback only, contacts nothing and leaves nothing behind."""

import contextlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import stress
from stress.machine.processes import descendants

# Without both, Ray sends a usage report.
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
# Ray's sockets lie some 70 characters below its folder, and their paths may have 107.
_MAX_TEMP_CHARACTERS = 20
_SMALLEST_OBJECT_STORE_BYTES = 80 * 2**20
# Ray keeps the first token that a process gives it.
_TOKEN = secrets.token_hex(32)


class EmbeddedRay:
    def __init__(self) -> None:
        temp = tempfile.gettempdir()
        short = temp if len(temp) <= _MAX_TEMP_CHARACTERS else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="eps", dir=short))
        self._path = os.pathsep.join(
            [str(Path(stress.__file__).parents[1]), *filter(None, sys.path)]
        )
        self._janitor = subprocess.Popen(
            [sys.executable, "-m", "stress.launch.janitor", str(self._folder)],
            env={**os.environ, "PYTHONPATH": self._path},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        self._others = {process.pid for process in descendants(os.getpid())}

    def start(self) -> None:
        # Ray asks the cloud metadata addresses who it is unless this file is in its HOME.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        switches = {
            **NO_REPORTS,
            # Otherwise it probes a route to a public address and listens on every interface.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": _TOKEN,
            "HOME": str(self._folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": self._path,
            # Ray would kill an agent when the host's memory runs short, which may be the test.
            "RAY_memory_monitor_refresh_ms": "0",
            # Ranks would inherit the low priority that Ray gives its workers.
            "RAY_worker_niceness": "0",
        }
        with temporary_environment(switches):
            import ray
            from ray._private import ray_constants

            # It read the switch when it was imported, which may have been before this.
            ray_constants.ENABLE_RAY_CLUSTER = False
            try:
                ray.init(
                    address="local",
                    num_cpus=0,
                    num_gpus=0,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    object_store_memory=_SMALLEST_OBJECT_STORE_BYTES,
                    _temp_dir=str(self._folder),
                )
            finally:
                self._hand_over()

    def stop(self) -> None:
        try:
            if "ray" in sys.modules:
                sys.modules["ray"].shutdown()
        finally:
            self._janitor.communicate()

    def _hand_over(self) -> None:
        assert self._janitor.stdin is not None
        for process in descendants(os.getpid()):
            if process.pid not in self._others and process.parent not in self._others:
                self._janitor.stdin.write(f"{process.pid} {process.start_ticks}\n".encode())


@contextlib.contextmanager
def temporary_environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

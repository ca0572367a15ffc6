"""A Ray of our own that listens on loopback only, contacts nothing and leaves nothing behind."""

import contextlib
import dataclasses
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import stress
from stress.launch.heap import one_heap_here
from stress.machine.janitor import IN_ORDER, OWNER_VARIABLE
from stress.scenario.schema import Scenario
from stress.targets.reports import Launch, interface_defaults
from stress.targets.synthetic.forks import ForkServerFactory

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
        self._folder = Path(short, f"eps{secrets.token_urlsafe(6)}")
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
        # Only now, so that the folder is never there without a janitor.
        try:
            self._folder.mkdir(mode=0o700)
        except OSError:
            self._janitor.kill()
            self._janitor.communicate()
            raise
        self._owner = {OWNER_VARIABLE: str(self._folder)}
        self._factory: ForkServerFactory | None = None
        # Ray gets a private HOME and no GPUs, so the ranks inherit from the driver instead.
        here = str(Path.cwd())
        self._surroundings = Launch(
            env={},
            # torch's rendezvous would ask the name server who ::ffff:127.0.0.1 is.
            defaults={**interface_defaults("lo"), "RES_OPTIONS": "attempts:0"},
            base_env={**os.environ, **self._owner},
            path=[*(entry or here for entry in sys.path), here],
            folder=here,
        )

    def launch_for(self, scenario: Scenario) -> Launch:
        launch = dataclasses.replace(self._surroundings, env=dict(scenario.env))
        # A fault on a node acts on what descends from its agent.
        on_nodes = any(fault.stopped_node is not None for fault in scenario.faults)
        if self._factory is None or self._factory.launch != launch or on_nodes:
            return launch
        return dataclasses.replace(launch, factory=self._factory.path)

    def start(self, first: Scenario | None) -> None:
        if first is not None and first.server is None:
            self._factory = ForkServerFactory(self.launch_for(first), self._folder / "factory")
        # Ray asks the cloud metadata addresses who it is unless this file is in its HOME.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        switches = {
            **NO_REPORTS,
            **one_heap_here(),
            **self._owner,
            # Ray's titles for its processes would overwrite the environment that the janitor reads.
            "SPT_NOENV": "1",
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
            # Nothing reads these, and they cost the ranks a share of a small host.
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
        }
        with temporary_environment(switches):
            import ray
            from ray._private import ray_constants

            # It read the switch when it was imported, which may have been before this.
            ray_constants.ENABLE_RAY_CLUSTER = False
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
            _trim(ray._private.worker._global_node)

    def stop(self) -> None:
        try:
            if "ray" in sys.modules:
                sys.modules["ray"].shutdown()
        finally:
            self._janitor.communicate(IN_ORDER)
            if self._factory is not None:
                self._factory.close()


def _trim(node: Any) -> None:
    """Ray has no settings for these, and a release that lacks the methods only costs more."""
    # Nothing here scales, forwards logs or has a dashboard.
    for name in ("kill_monitor", "kill_log_monitor", "kill_dashboard"):
        if hasattr(node, name):
            getattr(node, name)(check_alive=False)
    # Its folder is about to be removed, so a graceful end would only take over a second more.
    if kill := getattr(node, "kill_all_processes", None):
        node.kill_all_processes = lambda **options: kill(**{**options, "allow_graceful": False})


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

"""A connection to Ray, made when first needed, and agents that are kept from run to run."""

import logging
import os
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from stress.errors import BadInput, CannotStart
from stress.launch.embedded import NO_REPORTS, EmbeddedRay, temporary_environment
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet

_CONNECT_S = 5.0


class Cluster:
    def __init__(self, address: str | None = None) -> None:
        """Ray is embedded unless there is an `address`, `RAY_ADDRESS` or a Ray in this process."""
        self.address = address or os.environ.get("RAY_ADDRESS")
        self._borrowed = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.embedded = not self._borrowed and self.address in (None, "", "local")
        self._own_ray: EmbeddedRay | None = None
        self._connected = self._borrowed
        self._fleet: Fleet | None = None
        self._shape: object = None
        # By url, what earlier runs have learnt of servers that were already running.
        self.found_servers: dict[str, object] = {}
        needs_no_port = self.embedded or self._borrowed or self.address == "auto"
        self._endpoint = None if needs_no_port else _endpoint(self.address or "")

    @property
    def fleet(self) -> "Fleet | None":
        """The agents of the current or the last run."""
        return self._fleet

    def connect(self, scenario: Scenario | None = None) -> None:
        """`scenario` is the one that will run first, if that is known."""
        if self._connected:
            return
        try:
            if self.embedded:
                self._own_ray = EmbeddedRay()
                self._own_ray.start(scenario)
            else:
                if self._endpoint is not None:
                    # Ray itself would go on trying for minutes.
                    socket.create_connection(self._endpoint, _CONNECT_S).close()
                with temporary_environment(NO_REPORTS):
                    import ray

                    ray.init(self.address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            self.close()
            where = "start" if self.embedded else f"be reached at {self.address}"
            raise CannotStart(f"Ray could not {where}: {error}") from error
        self._connected = True

    def fleet_for(self, scenario: Scenario, check: Callable[[], None]) -> "Fleet":
        """The last run's agents, if they are all well and placed as this scenario needs."""
        from stress.launch.fleet import Fleet
        from stress.launch.placement import place, require_no_cluster

        topology, needs_gpu = scenario.topology, scenario.backend_info.needs_gpu
        if self.embedded:
            require_no_cluster(topology)
        shape = topology.nodes if self.embedded else (topology, needs_gpu)
        if self._fleet is not None and not (self._fleet.reusable and shape == self._shape):
            self._release()
        if self._fleet is None:
            local = self._own_ray.launch_for if self._own_ray else None
            self._fleet = Fleet(place(scenario, self.embedded, check), local)
            self._shape = shape
        return self._fleet

    def close(self) -> None:
        if self._own_ray is not None:
            if self._fleet is not None:
                self._fleet.end_kept()
            self._fleet = None
            self._own_ray.stop()
            self._own_ray = None
        elif self._connected:
            self._release()
            if not self._borrowed:
                sys.modules["ray"].shutdown()
        self._connected = self._borrowed

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _release(self) -> None:
        if self._fleet is not None:
            self._fleet.release()
            self._fleet = None


def _endpoint(address: str) -> tuple[str, int]:
    expected = f"the Ray address {address!r:.80} should be HOST:PORT, auto or local"
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise BadInput(expected) from None
    if parts.scheme in ("http", "https"):
        raise BadInput(
            f"{address} is the address of Ray's Jobs API. Use `epstress submit --address {address} "
            "-- COMMAND...`, or give the head's HOST:6379."
        )
    if not host or not port or parts.scheme not in ("", "ray"):
        raise BadInput(expected)
    return host, port

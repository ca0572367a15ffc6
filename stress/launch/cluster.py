"""A connection to Ray, made when first needed, and agents that are kept from run to run."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stress.errors import CannotStart
from stress.launch.embedded import NO_REPORTS, EmbeddedRay, temporary_environment
from stress.launch.reports import Launch
from stress.scenario.schema import Scenario

if TYPE_CHECKING:
    from stress.launch.fleet import Fleet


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

    def connect(self) -> None:
        if self._connected:
            return
        try:
            if self.embedded:
                self._own_ray = EmbeddedRay()
                self._own_ray.start()
            else:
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
        from stress.launch.placement import place

        topology, needs_gpu = scenario.topology, scenario.backend_info.needs_gpu
        shape = topology.nodes if self.embedded else (topology, needs_gpu)
        if self._fleet is not None and not (self._fleet.reusable and shape == self._shape):
            self._release()
        if self._fleet is None:
            self._fleet = Fleet(place(scenario, self.embedded, check), self._surroundings())
            self._shape = shape
        return self._fleet

    def close(self) -> None:
        if self._own_ray is not None:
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

    def _surroundings(self) -> Launch | None:
        """Embedded Ray has a private HOME and no GPUs, so its ranks inherit from the driver."""
        if not self.embedded:
            return None
        folder = str(Path.cwd())
        path = [entry or folder for entry in sys.path]
        return Launch(
            env={}, defaults={}, base_env=dict(os.environ), path=[*path, folder], folder=folder
        )

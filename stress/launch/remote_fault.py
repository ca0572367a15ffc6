"""Keeps a fault in force on another host. Ray ends it with the driver, and that undoes the fault.

The node's agent cannot do this, since it may be the very thing that is frozen.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stress.faults.actions.lab import lab_node
from stress.faults.actions.process import FaultProcess, FaultUpdate, ProcessOrder
from stress.machine.processes import look_up


@dataclass(frozen=True, kw_only=True)
class ProcessLocation:
    pid: int
    start_ticks: int
    ray_node: str
    lab_node: int | None
    # Processes for which this is the same see the same processes and network.
    surroundings: tuple[str, ...]


def process_location() -> ProcessLocation:
    process = look_up(os.getpid())
    assert process is not None
    namespaces = (str(Path("/proc/self/ns", name).readlink()) for name in ("pid", "net"))
    return ProcessLocation(
        pid=process.pid,
        start_ticks=process.start_ticks,
        ray_node=ray.get_runtime_context().get_node_id(),
        lab_node=lab_node(),
        surroundings=(Path("/proc/sys/kernel/random/boot_id").read_text(), *namespaces),
    )


class RemoteFault:
    """A `FaultProcess` on another Ray node. No method waits."""

    def __init__(self, order: ProcessOrder, ray_node: str, patience_s: float) -> None:
        remote: Any = ray.remote
        strategy = NodeAffinitySchedulingStrategy(ray_node, soft=False)
        self._actor = remote(num_cpus=0, scheduling_strategy=strategy)(_FaultActor).remote(order)
        self._patience_s = patience_s
        self._asked: Any = None
        self._start_by_s: float | None = None

    def start(self) -> None:
        self._actor.start.remote()
        self._asked = self._actor.updates.remote()
        self._start_by_s = time.monotonic() + self._patience_s

    def updates(self) -> list[FaultUpdate]:
        if self._asked is None:
            return []
        if not ray.wait([self._asked], timeout=0)[0]:
            if self._start_by_s is None or time.monotonic() < self._start_by_s:
                return []
            ray.kill(self._actor)
            return [FaultUpdate("stuck", f"Ray ran nothing on that node in {self._patience_s:g} s")]
        try:
            updates: list[FaultUpdate] = ray.get(self._asked)
        except ray.exceptions.RayError:
            return [FaultUpdate("stuck", "contact with that node was lost")]
        is_over = any(one.is_last for one in updates)
        self._asked, self._start_by_s = None if is_over else self._actor.updates.remote(), None
        if is_over:
            self.end()
        return updates

    def end(self) -> None:
        if self._asked is None:
            ray.kill(self._actor)
        else:
            self._actor.end.remote()


class _FaultActor(FaultProcess):
    """A subclass of its own, because Ray modifies the class of which it makes an actor."""

"""Puts one agent on each node."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stress.errors import CannotStart
from stress.launch.agent import Agent
from stress.scenario.schema import Scenario

# Polling must never keep another call waiting.
_AGENT_THREADS = 4


@dataclass
class Placement:
    agents: list[Any]
    group: Any = None

    def release(self) -> None:
        for agent in self.agents:
            ray.kill(agent)
        if self.group is not None:
            remove_placement_group(self.group)


def place(scenario: Scenario, embedded: bool, check: Callable[[], None]) -> Placement:
    """`check` raises if the wait is to be given up."""
    remote: Any = ray.remote
    actor = remote(num_cpus=0, max_concurrency=_AGENT_THREADS, max_restarts=0)(Agent)
    nodes = range(scenario.topology.nodes)
    if embedded:
        return Placement([actor.remote(node) for node in nodes])
    bundles = _bundles(scenario)
    placement = Placement([], placement_group(bundles, strategy="STRICT_SPREAD"))
    try:
        _await(placement.group, bundles, scenario.deadlines.placement, check)
    except BaseException:
        placement.release()
        raise
    for node in nodes:
        index = node % len(bundles)
        strategy = PlacementGroupSchedulingStrategy(placement.group, index)
        # Colocated agents share the first one's reservation.
        gpus = bundles[index].get("GPU", 0) if node == index else 0
        placement.agents.append(
            actor.options(scheduling_strategy=strategy, num_gpus=gpus).remote(node)
        )
    return placement


def _bundles(scenario: Scenario) -> list[dict[str, float]]:
    topology = scenario.topology
    hosts = 1 if topology.colocate else topology.nodes
    if scenario.backend_info.needs_gpu is False:
        return [{"CPU": 0.01}] * hosts
    return [{"GPU": 1 if topology.share_gpus else topology.ranks // hosts}] * hosts


def _await(
    group: Any, bundles: list[dict[str, float]], deadline_s: float, check: Callable[[], None]
) -> None:
    end = time.monotonic() + deadline_s
    while not group.wait(0.2):
        check()
        if time.monotonic() > end:
            alive = sum(node["Alive"] for node in ray.nodes())
            raise CannotStart(
                f"Ray found no {len(bundles)} hosts with {bundles[0]} free in {deadline_s:g} s. "
                f"The cluster has {alive} nodes. topology.colocate: true puts all nodes on one."
            )

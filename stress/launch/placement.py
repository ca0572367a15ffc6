"""Puts one agent on each node."""

import inspect
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stress.errors import CannotStart
from stress.launch.agent import Agent
from stress.launch.gpu_order import remember_gpu_order
from stress.launch.heap import one_heap_on_nodes
from stress.launch.hosts import CPU_SHARE, Host, flaw, gpus_needed, listed, live_hosts, named
from stress.scenario.schema import Scenario
from stress.scenario.topology import Topology

# Polling, probing and reading counters must never keep another call waiting.
_AGENT_THREADS = 8
_LOOK_S = 0.2
# Ray nices its workers by 15. Ranks would inherit that, and starve on a busy host.
_NOT_NICED = {"RAY_worker_niceness": "0"}
Bundle = dict[str, float]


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
    topology = scenario.topology
    remote: Any = ray.remote
    actor = remote(num_cpus=0, max_concurrency=_AGENT_THREADS, max_restarts=0)(Agent)
    if embedded:
        return Placement([actor.remote(node) for node in range(topology.nodes)])
    end_s = time.monotonic() + scenario.deadlines.placement
    pinned = _await_named_hosts(scenario, end_s, check)
    bundles = _bundles(scenario, pinned, live_hosts())
    job_env = ray.get_runtime_context().runtime_env.get("env_vars", {})
    env = _NOT_NICED | one_heap_on_nodes(job_env) | remember_gpu_order(job_env)
    placement = Placement([], _reserve(bundles, topology, pinned))
    try:
        while not placement.group.wait(_LOOK_S):
            check()
            if time.monotonic() > end_s:
                hosts = pinned or live_hosts()
                raise CannotStart(what_is_missing(scenario, bundles, hosts, _free_resources()))
        order = range(len(bundles)) if pinned else _by_name(placement.group)
        for node in range(topology.nodes):
            index = order[node % len(order)]
            strategy = PlacementGroupSchedulingStrategy(placement.group, index)
            # Colocated agents share the first one's reservation.
            gpus = bundles[index].get("GPU", 0) if node < len(order) else 0
            options = actor.options(
                scheduling_strategy=strategy, num_gpus=gpus, runtime_env={"env_vars": env}
            )
            placement.agents.append(options.remote(node))
    except BaseException:
        placement.release()
        raise
    return placement


def require_no_cluster(topology: Topology) -> None:
    """An embedded Ray cannot do what these keys ask, and to ignore them would be a false test."""
    asked = {
        "hosts": topology.hosts not in (None, [socket.gethostname()]),
        "labels": topology.labels,
        "data_interface": topology.data_interface not in (None, "lo"),
    }
    for key in filter(asked.get, asked):
        raise CannotStart(
            f"topology.{key} needs a cluster, and there is no --address or RAY_ADDRESS. "
            f"To run on this host, add --set topology.{key}=null."
        )


def what_is_missing(
    scenario: Scenario, bundles: Sequence[Bundle], hosts: Sequence[Host], free: dict[str, Bundle]
) -> str:
    topology, resource = scenario.topology, "GPU" if "GPU" in bundles[0] else "CPU"
    gpus = gpus_needed(scenario, hosts)
    by_state = defaultdict(list)
    for host in hosts:
        wanted = max(host.gpus if topology.hosts else bundles[0]["GPU"], 1) if gpus else CPU_SHARE
        busy = free.get(host.id, {}).get(resource, 0.0) < wanted
        state = flaw(host, topology.labels, int(wanted) if gpus else 0)
        by_state[state or (f"{resource}s in use" if busy else "free")].append(host.name)
    each = f"{bundles[0]['GPU']:g} free GPUs" if resource == "GPU" else "a free CPU"
    states = "; ".join(f"{state}: {listed(names)}" for state, names in by_state.items())
    too_few = len(hosts) < len(bundles)
    return (
        f"after {scenario.deadlines.placement:g} s (deadlines.placement), Ray has "
        f"{len(by_state.get('free', ()))} of the {len(bundles)} hosts needed, each with {each} "
        f"({states}).{' topology.colocate: true puts all nodes on one host.' * too_few}"
    )


def _free_resources() -> dict[str, dict[str, float]]:
    """By node. Ray has no public call for this, so only a message depends on it."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def _await_named_hosts(scenario: Scenario, end_s: float, check: Callable[[], None]) -> list[Host]:
    """A host may still be joining. One that is there and will not do is refused at once."""
    topology = scenario.topology
    while True:
        hosts = live_hosts()
        missing = [w for w in topology.hosts or () if not any(h.answers_to(w) for h in hosts)]
        if not missing or time.monotonic() > end_s:
            break
        check()
        time.sleep(_LOOK_S)
    pinned = named(topology.hosts or (), hosts)
    for host in pinned:
        if problem := flaw(host, topology.labels, gpus_needed(scenario, hosts)):
            raise CannotStart(f"topology.hosts names {host.name}, which has {problem}")
    return pinned


def _bundles(scenario: Scenario, pinned: Sequence[Host], hosts: Sequence[Host]) -> list[Bundle]:
    """Each takes all of a host's GPUs, so that its ranks see them and no other job shares them."""
    topology, gpus = scenario.topology, gpus_needed(scenario, hosts)

    def whole(host_gpus: int) -> Bundle:
        return {"GPU": host_gpus} if gpus else {"CPU": CPU_SHARE}

    if pinned:
        return [{**whole(host.gpus), f"node:{host.address}": 0.001} for host in pinned]
    count = 1 if topology.colocate else topology.nodes
    sizes = Counter(host.gpus for host in hosts if not flaw(host, topology.labels, gpus))
    # The largest size that enough hosts have. With too few, an autoscaler may yet add more.
    enough = [size for size in sizes if sum(n for s, n in sizes.items() if s >= size) >= count]
    return [whole(max(enough, default=min(sizes, default=gpus)))] * count


def _reserve(bundles: list[Bundle], topology: Topology, pinned: Sequence[Host]) -> Any:
    options: dict[str, Any] = {}
    if "bundle_label_selector" in inspect.signature(placement_group).parameters:
        # Two raylets can share an address, so the id is the surer pin.
        selectors = [{"ray.io/node-id": host.id} for host in pinned]
        if pinned or topology.labels:
            options["bundle_label_selector"] = selectors or [topology.labels] * len(bundles)
    elif topology.labels and not pinned:
        raise CannotStart(f"Ray {ray.__version__} cannot place by label. Use topology.hosts.")
    try:
        return placement_group(bundles, strategy="STRICT_SPREAD", **options)
    except ValueError as error:
        raise CannotStart(f"Ray refuses this placement: {error}") from None


def _by_name(group: Any) -> list[int]:
    """The bundles in the order of their hosts, so that a rerun gives each host the same ranks."""
    positions = {host.id: position for position, host in enumerate(live_hosts())}
    placed: dict[int, str] = placement_group_table(group)["bundles_to_node_id"]
    return sorted(placed, key=lambda index: positions.get(placed[index], len(positions)))

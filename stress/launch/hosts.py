"""The hosts of a Ray cluster: which of them a scenario can use, and why the others will not do."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stress.errors import CannotStart, suggest
from stress.machine.sysfs import natural
from stress.scenario.schema import Scenario

T = TypeVar("T")

# A bundle must hold something, and this much leaves a CPU node to others too.
CPU_SHARE = 0.01
_DOMAIN_LABELS = ("ray.io/gpu-domain", "nvidia.com/gpu.clique")
_MAX_NAMED = 6
# Ray's NodeDeathInfo.UNEXPECTED_TERMINATION: not a node that was stopped or scaled away.
_UNEXPECTED_DEATH = 2


@dataclass(frozen=True, kw_only=True)
class Host:
    id: str
    name: str
    address: str
    gpus: int = 0
    cpus: float = 0.0
    is_head: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def order(self) -> tuple[str, Any]:
        """Keeps the hosts of an NVLink domain together."""
        domain = next((self.labels[key] for key in _DOMAIN_LABELS if key in self.labels), "")
        return domain, natural(self.name)

    def answers_to(self, word: str) -> bool:
        return word in (self.name, self.name.partition(".")[0], self.address, self.id)


def live_hosts() -> list[Host]:
    """In order, each with a name of its own."""
    hosts = [
        Host(
            id=node["NodeID"],
            name=node["NodeManagerHostname"],
            address=node["NodeManagerAddress"],
            gpus=int(node["Resources"].get("GPU", 0)),
            cpus=node["Resources"].get("CPU", 0.0),
            is_head="node:__internal_head__" in node["Resources"],
            labels=node.get("Labels", {}),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    names = Counter(host.name for host in hosts)
    hosts = [h if names[h.name] == 1 else replace(h, name=f"{h.name}.{h.id[:8]}") for h in hosts]
    return sorted(hosts, key=lambda host: host.order)


def dead_hosts(labels: Mapping[str, str]) -> dict[str, str]:
    """Those with these labels that died and have not come back, each with a sentence to say so."""
    nodes = ray.nodes()
    alive = {node["NodeManagerHostname"] for node in nodes if node["Alive"]}
    return {
        name: f"Ray has lost {name}. To go on without it, name the others with --hosts."
        for node in nodes
        if (name := node["NodeManagerHostname"]) not in alive
        and node.get("DeathReason", _UNEXPECTED_DEATH) == _UNEXPECTED_DEATH
        and labels.items() <= node.get("Labels", {}).items()
    }


def workers(hosts: Sequence[Host]) -> list[Host]:
    """All but a head that is there only to be the head. A worker that lost its GPUs stays."""
    any_gpus = any(host.gpus for host in hosts)
    kept = [h for h in hosts if not h.is_head or (h.gpus if any_gpus else h.cpus)]
    return kept or list(hosts)


def named(words: Iterable[str], hosts: Sequence[Host]) -> list[Host]:
    found: list[Host] = []
    for word in words:
        matches = [host for host in hosts if host.name == word]
        matches = matches or [host for host in hosts if host.answers_to(word)]
        if not matches:
            hint = suggest(word, (host.name for host in hosts))
            raise CannotStart(f"the cluster has no live host {word}. {hint[:400]}")
        if len(matches) > 1:
            raise CannotStart(f"{word} could be any of {listed(h.name for h in matches)}")
        if matches[0] in found:
            raise CannotStart(f"{word} is {matches[0].name}, which is named already")
        found += matches
    return found


def gpus_needed(scenario: Scenario, hosts: Sequence[Host]) -> int:
    """On each host. A back end that does not say gets GPUs if there are any."""
    topology, needs_gpu = scenario.topology, scenario.backend_info.needs_gpu
    if not (any(host.gpus for host in hosts) if needs_gpu is None else needs_gpu):
        return 0
    if topology.share_gpus:
        return 1
    return topology.ranks if topology.colocate else topology.ranks_per_node


def flaw(host: Host, labels: Mapping[str, str], gpus: int) -> str | None:
    """Why the host cannot take a node, however long one waits."""
    for key, value in labels.items():
        if host.labels.get(key) != value:
            return f"no label {key}={value}"
    if host.gpus < gpus:
        return f"only {host.gpus} of {gpus} GPUs" if host.gpus else "no GPU"
    return None if gpus or host.cpus else "no CPU"


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")


def why_lost(error: BaseException) -> str:
    """Ray's account of a dead actor or task, in one line."""
    if missing := re.search(r"No module named '(\w+)", str(error)):
        return (
            f"Python there cannot import {missing[1]}. Install epstress in every node's image, "
            "or use `epstress submit --working-dir .` from a checkout."
        )
    return str(error).strip().splitlines()[-1].strip()[:300]


def ask_each(
    hosts: Sequence[Host],
    function: Callable[..., T],
    timeout_s: float,
    check: Callable[[], None],
    arguments: Mapping[str, Sequence[Any]] | None = None,
) -> tuple[dict[str, T], dict[str, str]]:
    """Answers by host, and why the others gave none. It reserves nothing, so busy hosts answer."""
    remote: Any = ray.remote
    task = remote(num_cpus=0, max_retries=0)(function)
    calls = {
        host.name: task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(host.id, soft=False)
        ).remote(*(arguments[host.name] if arguments else ()))
        for host in hosts
    }
    pending, end_s = list(calls.values()), time.monotonic() + timeout_s
    while pending and time.monotonic() < end_s:
        check()
        pending = ray.wait(pending, num_returns=len(pending), timeout=0.2)[1]
    answers, silent = {}, {}
    for name, call in calls.items():
        if call in pending:
            ray.cancel(call, force=True)
            silent[name] = f"no answer in {timeout_s:g} s"
            continue
        try:
            answers[name] = ray.get(call)
        except ray.exceptions.RayError as error:
            silent[name] = why_lost(error)
    return answers, silent

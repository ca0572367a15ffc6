"""What `isolate` runs: its own workload, or the user's scenario cut down to one or two hosts."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from stress.scenario.loading import dump_scenario, parse_scenario
from stress.scenario.schema import Scenario

# Once a host has torch loaded, Gloo connects in well under a second or not at all.
WARM_GLOO_STARTUP_S = 10.0


def own_workload(gpus_per_host: int, overrides: Iterable[str]) -> Scenario:
    """A set duration, so that a slow link takes no longer to try than a good one."""
    on_gpus = gpus_per_host > 0
    scenario = {
        "name": "isolate",
        "topology": {"ranks_per_node": gpus_per_host or 2},
        "backend": "nccl" if on_gpus else "gloo",
        "model": {"preset": "deepseek-v3", "layers": 2, **({} if on_gpus else {"hidden": 1024})},
        "workload": {
            "duration": "5s" if on_gpus else "2s",
            # Enough that the time goes into moving rows.
            "tokens_per_rank": 4096 if on_gpus else 64,
        },
        # A trial that has stalled has failed, and need not wait 100 s for DeepEP to say so.
        "deadlines": {"step": "10s", "warmup": "300s" if on_gpus else "30s", "linger": "0s"},
    }
    return parse_scenario(yaml.safe_dump(scenario), "isolate's workload", overrides)


def on_hosts(scenario: Scenario, hosts: Sequence[str], startup_s: float | None = None) -> Scenario:
    """Without faults and `expect`: a trial asks whether these hosts fail by themselves."""
    data: dict[str, Any] = yaml.safe_load(dump_scenario(scenario))
    topology, workload = data["topology"], data["workload"]
    ranks = len(hosts) * scenario.topology.ranks_per_node
    topology |= {"nodes": len(hosts), "hosts": list(hosts), "colocate": False}
    topology.pop("nvlink_domain", None)
    # A host alone sends nothing over the network.
    transport = scenario.require.transport if len(hosts) > 1 else None
    data |= {"faults": [], "expect": {}, "require": {"transport": transport}}
    if isinstance(workload["tokens_per_rank"], list):
        workload["tokens_per_rank"] = _extremes(workload["tokens_per_rank"], ranks)
    for key, count in (("rank", ranks), ("node", len(hosts))):
        if key in workload["routing"]:
            workload["routing"][key] %= count
    if startup_s is not None:
        data["deadlines"]["startup"] = f"{startup_s}s"
    return parse_scenario(yaml.safe_dump(data), f"{scenario.name} on {' and '.join(hosts)}")


def _extremes(tokens: list[int], ranks: int) -> list[int]:
    """The largest and the smallest batches in turn, so that the imbalance is kept."""
    ordered = sorted(tokens)
    in_turn = itertools.chain.from_iterable(zip(reversed(ordered), ordered, strict=True))
    return list(itertools.islice(itertools.cycle(in_turn), ranks))

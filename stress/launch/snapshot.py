"""Takes the snapshots of this host, or of every node of a Ray cluster at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stress.launch.cluster import Cluster
from stress.launch.snapshot_host import HostSnapshot, snapshot_host

# For a node to start a worker and answer, beyond the time that it samples.
_ANSWER_S = 20.0


def take_snapshots(
    address: str | None, pids: Sequence[int], duration_s: float
) -> tuple[list[HostSnapshot], dict[str, str]]:
    """The hosts that have ranks, and why any host gave no answer."""
    silent: dict[str, str] = {}
    with Cluster("local" if pids else address) as cluster:
        if cluster.embedded or pids:
            answers = [snapshot_host(pids or None, duration_s)]
        else:
            answers, silent = _ask_cluster(cluster, duration_s)
    hosts: list[HostSnapshot] = []
    seen: set[str] = set()
    # Where several nodes see the same processes, the one whose network they use speaks for them.
    for answer in sorted(answers, key=lambda answer: not answer.shares_network):
        if answer.processes - seen:
            hosts.append(answer)
            seen |= answer.processes
    return hosts, silent


def _ask_cluster(cluster: Cluster, duration_s: float) -> tuple[list[HostSnapshot], dict[str, str]]:
    cluster.connect()
    from stress.launch.hosts import ask_each, live_hosts

    take = partial(snapshot_host, None, duration_s, is_ray_node=True)
    # Ray makes tasks only of plain functions.
    answers, silent = ask_each(live_hosts(), lambda: take(), duration_s + _ANSWER_S, lambda: None)
    return [replace(answer, host=name) for name, answer in answers.items()], silent

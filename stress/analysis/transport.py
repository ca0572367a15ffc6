"""What carried a run's rows, from the bytes that each host's counters saw arrive.

The checks know the least that must have arrived. Counters also see other jobs' traffic, so a
transport is proved only if it carried that much and the others could not have.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stress.analysis.node_facts import size
from stress.analysis.verdict import Transport
from stress.scenario.schema import Scenario
from stress.softnic.counters import Counters

# Ray's own messages would drown less than this.
MIN_BYTES = 4 * 2**20
# Shares of the bytes that were due: enough to have carried them, and too little to matter.
_ENOUGH, _TRACE = 0.9, 0.1
# A port also counts InfiniBand's headers: up to 76 bytes on each IPoIB packet of 2,044.
_IPOIB_HEADERS = 0.05


@dataclass(frozen=True, kw_only=True)
class Carrier(Transport):
    evidence: str


@dataclass(frozen=True, eq=False)
class Meter:
    """One host's counters."""

    host: str
    nvlink_domain: str | None
    has_rdma: bool
    # Gained during the run, by rdma, nvlink, socket, ipoib or loopback. Absent if not counted.
    received_bytes: Mapping[str, int]


@dataclass(frozen=True)
class Observed:
    # By node. Nodes on one host have the same one.
    meters: Sequence[Meter]
    # By source and destination rank, in the steps that were checked.
    dispatched_bytes: NDArray[np.int64]


def transport_of(scenario: Scenario, gpus: Mapping[int, str], observed: Observed | None) -> Carrier:
    """`gpus` has each rank's GPU. Between hosts if there are several, and else between ranks."""
    cards = len(set(gpus.values()))
    posing_as_hosts = scenario.backend_info.uses_nccl_collectives and cards < len(gpus)
    if scenario.backend_info.uses_tcp:
        return Carrier(
            name="tcp", proved=True, evidence=f"{scenario.backend.capitalize()} sends over sockets"
        )
    if cards == 1 and not posing_as_hosts:
        return Carrier(name="local", proved=True, evidence="every rank is on one GPU")
    if observed is None:
        return Carrier(name="unknown", evidence="not every host's counters were read at the end")
    if posing_as_hosts and not any(m.has_rdma or m.nvlink_domain for m in observed.meters):
        evidence = "ranks that share a GPU pose as hosts, and there is no RDMA port"
        return Carrier(name="tcp", proved=True, evidence=evidence)
    return _measured(scenario.topology.ranks_per_node, observed)


def soft_transport(counters: Counters | None) -> Carrier:
    """It never counts as `rdma`."""
    if counters is None:
        return Carrier(name="soft-rdma", evidence="the soft NIC's counters were not read")
    carried = size(sum(port.received_bytes for port in counters.ports))
    evidence = f"every rank is on one GPU, and the soft NIC carried {carried} between their nodes"
    return Carrier(name="soft-rdma", proved=True, evidence=evidence)


def _measured(ranks_per_node: int, observed: Observed) -> Carrier:
    meters = observed.meters
    hosts = list(dict.fromkeys(meters))
    domains: dict[Hashable, list[Meter]] = {}
    for meter in hosts:
        domains.setdefault(meter.nvlink_domain or meter, []).append(meter)
    if len(hosts) == 1:
        due = _due_bytes(observed, lambda rank: rank).total()
        return _carrier(hosts, due, sockets=("loopback",), nvlink=True)
    # A library may send a token just once to a whole domain, so domains are judged whole.
    groups = list(domains.values()) if len(domains) > 1 else [[meter] for meter in hosts]
    group_of = {meter: index for index, group in enumerate(groups) for meter in group}
    dues = _due_bytes(observed, lambda rank: group_of[meters[rank // ranks_per_node]])
    # A group whose experts nobody chose has nothing to show.
    judged = [index for index in dues if dues[index] >= MIN_BYTES] or [0]
    found = [_carrier(groups[i], dues[i], ("socket", "ipoib"), len(domains) == 1) for i in judged]
    # One host that fell back is enough to say so, and one in doubt is enough to doubt.
    return min(found, key=lambda one: ("tcp", "unknown", "rdma", "nvlink").index(one.name))


def _due_bytes(observed: Observed, group_of: Callable[[int], int]) -> Counter[int]:
    """What each group of ranks must have received: from each outsider, its busiest rank's share."""
    sent = observed.dispatched_bytes
    groups = np.array([group_of(rank) for rank in range(len(sent))])
    due: Counter[int] = Counter()
    for group in dict.fromkeys(groups.tolist()):
        inside = groups == group
        due[group] = int(sent[np.ix_(~inside, inside)].max(axis=1).sum())
    return due


def _carrier(meters: Sequence[Meter], due: int, sockets: Sequence[str], nvlink: bool) -> Carrier:
    """`nvlink`: whether NVLink reaches the senders at all."""

    def received(*kinds: str) -> int:
        return sum(meter.received_bytes.get(kind, 0) for meter in meters for kind in kinds)

    # An InfiniBand port counts the sockets that run over it, too.
    most_by_rdma = max(0, received("rdma") - received("ipoib"))
    least_by_rdma = max(0, most_by_rdma - int(_IPOIB_HEADERS * received("ipoib")))
    # What may be headers is left out, unless it is so much that the rows could hide in it.
    by_rdma = least_by_rdma if most_by_rdma < _ENOUGH * due else most_by_rdma
    seen = {"rdma": by_rdma, "tcp": received(*sockets)}
    if nvlink:
        seen["nvlink"] = received("nvlink")
    amounts = ", ".join(f"{size(size_bytes)} by {name}" for name, size_bytes in seen.items())
    where = meters[0].host + (f" and {len(meters) - 1} more" if len(meters) > 1 else "")
    evidence = f"{where} received {amounts}; at least {size(due)} were due"
    if due < MIN_BYTES:
        return Carrier(name="unknown", evidence=f"{evidence}, too little to tell")
    if any(meter.has_rdma and "rdma" not in meter.received_bytes for meter in meters):
        advice = "in a pod, Linux shows RDMA counters only with hostNetwork or a device of its own"
        evidence += f", and RDMA is not counted there ({advice})"
        return Carrier(name="unknown", evidence=evidence)
    carriers = [name for name in seen if seen[name] > _TRACE * due]
    if len(carriers) == 1 and seen[carriers[0]] >= _ENOUGH * due:
        return Carrier(name=carriers[0], proved=True, evidence=evidence)
    return Carrier(name="unknown", evidence=evidence)

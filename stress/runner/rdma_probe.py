"""Has the nodes probe the RDMA paths between them, in waves, for as long as time allows."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stress.analysis.rdma_paths import RdmaPath, RdmaSurvey, assess
from stress.backends.spec import BackendSpec
from stress.machine.perftest import (
    LONGEST_CALL_S,
    Check,
    Order,
    RdmaProbe,
    free_tcp_ports,
    run_probes,
)
from stress.machine.rdma_endpoints import Endpoint, Library, Rails, find_rails

# Runs a function on each node that is given arguments, within a time. Silent nodes are left out.
CallNodes = Callable[[Callable[..., Any], Mapping[int, Sequence[Any]], float], dict[int, Any]]

_CALL_S = 3.0
# The first call may have to start a process, and loads NVML.
_FIRST_CALL_S = 15.0
# A port takes part in one transfer each way at a time, or in this many probes of small reads.
_READS_AT_ONCE = 4
# Those of 128 nodes with 8 rails.
_MAX_PATHS = 2**17
_SILENT = "it did not answer"


@dataclass(frozen=True, kw_only=True)
class ProbePlan:
    # By node, where perftest's two ends can meet. It should not depend on the links under test.
    addresses: Sequence[str]
    # No wave starts after this time.
    budget_s: float
    library: Library | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    # By node. If it has none here, all of its GPUs count.
    gpu_uuids: Mapping[int, Collection[str]] = field(default_factory=dict)
    # Whether a port also sends to other rails. Some fabrics do not join their rails at all.
    across_rails: bool = False
    # By node. The nodes of one NVLink domain need no RDMA between them.
    domains: Sequence[str] | None = None


def library_of(backend: BackendSpec) -> Library | None:
    """The library whose settings choose the back end's ports, if that is known."""
    if backend.soft_nic_library:
        return Library(backend.soft_nic_library.upper())
    return Library.NCCL if backend.uses_nccl_collectives else None


def probe_rdma(plan: ProbePlan, call: CallNodes) -> RdmaSurvey | None:
    """None if every node says that it has no RDMA port."""
    nodes = range(len(plan.addresses))
    asked = {node: (plan.library, plan.env, plan.gpu_uuids.get(node, ())) for node in nodes}
    rails: dict[int, Rails] = call(find_rails, asked, _FIRST_CALL_S)
    if len(rails) == len(nodes) and not any(one.has_ports for one in rails.values()):
        return None
    end_s = time.monotonic() + plan.budget_s
    gaps = {node: gap for node in nodes if (gap := rails[node].gap if node in rails else _SILENT)}
    ready = {node: rails[node].endpoints for node in nodes if node not in gaps}
    in_use = _paths(ready, plan)
    paths = list(itertools.islice(in_use, _MAX_PATHS))
    paths_in_use = len(paths) + sum(1 for _ in in_use)
    unpaired = _unpaired(ready, paths)
    while time.monotonic() < end_s and (wave := _next_wave(paths, gaps)):
        probes, silent = _run_wave(paths, wave, plan.addresses, call)
        gaps |= dict.fromkeys(silent, _SILENT)
        for index, probe in probes.items():
            paths[index] = replace(paths[index], probes=(*paths[index].probes, probe))
    states = zip(paths, assess(paths), strict=True)
    kept = [p for p, one in states if p.probes or not one.wanted or {p.source, p.target} & {*gaps}]
    return RdmaSurvey(
        paths=tuple(kept),
        paths_in_use=paths_in_use,
        gaps=unpaired | gaps,
        settings={node: one.settings for node, one in rails.items() if one.settings},
    )


def _paths(ready: Mapping[int, Sequence[Endpoint]], plan: ProbePlan) -> Iterator[RdmaPath]:
    """Along the rails first. Each node begins with the next, so the first waves cover them all."""
    nodes, domains = list(ready), plan.domains
    pairs = [
        (source, target)
        for shift in range(1, len(nodes))
        for source, target in zip(nodes, nodes[shift:] + nodes[:shift], strict=True)
        if domains is None or domains[source] != domains[target]
    ]
    for source, target in pairs:
        for ends in _same_rail(ready[source], ready[target]):
            yield RdmaPath(source=source, target=target, ends=ends)
    for source, target in pairs if plan.across_rails else ():
        ours, theirs = ({end.port: end for end in ready[node]} for node in (source, target))
        done = {(a.port, b.port) for a, b in _same_rail(ready[source], ready[target])}
        for a, b in itertools.product(ours, theirs):
            if (a, b) not in done:
                yield RdmaPath(source=source, target=target, ends=(ours[a], theirs[b]))


def _same_rail(
    ours: Sequence[Endpoint], theirs: Sequence[Endpoint]
) -> list[tuple[Endpoint, Endpoint]]:
    """By position, since pods name their devices apart. If a node lacks some, by name."""
    if len(ours) == len(theirs):
        pairs = list(zip(ours, theirs, strict=True))
    else:
        pairs = [(a, b) for a in ours for b in theirs if a.port == b.port]
    return list({(a.port, b.port): (a, b) for a, b in pairs}.values())


def _unpaired(ready: Mapping[int, Sequence[Endpoint]], paths: Sequence[RdmaPath]) -> dict[int, str]:
    paired = {(path.source, path.ends[0].port) for path in paths}
    return {
        node: f"no other node has a port to pair with {', '.join(left)}"
        for node, ends in ready.items()
        if (left := sorted({end.port for end in ends if (node, end.port) not in paired}))
    }


def _next_wave(paths: Sequence[RdmaPath], without: Collection[int]) -> dict[int, Check]:
    """Doubts are settled first. Then comes whether paths answer, and last how fast they are."""
    queues: defaultdict[tuple[bool, ...], list[tuple[int, Check]]] = defaultdict(list)
    for index, (path, assessment) in enumerate(zip(paths, assess(paths), strict=True)):
        if (check := assessment.wanted) and not (path.source in without or path.target in without):
            is_new = not any(probe.check.is_bulk == check.is_bulk for probe in path.probes)
            # A path that loses packets can slow others, so those are not judged beside it.
            is_clean = not any(probe.resent for probe in path.probes)
            queues[is_new, check.is_bulk, is_clean].append((index, check))
    wave, taken = {}, Counter[tuple[str, int, str]]()
    for index, check in queues[min(queues)] if queues else ():
        path = paths[index]
        uses = [("out", path.source, path.ends[0].port), ("in", path.target, path.ends[1].port)]
        if all(taken[use] < (1 if check.is_bulk else _READS_AT_ONCE) for use in uses):
            taken.update(uses)
            wave[index] = check
    return wave


def _run_wave(
    paths: Sequence[RdmaPath], wave: Mapping[int, Check], addresses: Sequence[str], call: CallNodes
) -> tuple[dict[int, RdmaProbe], set[int]]:
    """Each path's probe, and the nodes that did not answer."""
    servers = Counter(paths[index].target for index in wave)
    nodes = {*servers, *(paths[index].source for index in wave)}
    free = call(free_tcp_ports, {node: (servers[node],) for node in nodes}, _CALL_S)
    if silent := nodes - free.keys():
        return {}, silent
    orders, sent = defaultdict(list), defaultdict(list)
    for index, check in wave.items():
        path = paths[index]
        near, far = path.ends
        server = Order(check=check, local=far, remote=near, tcp_port=free[path.target].pop())
        client = replace(server, local=near, remote=far, server=addresses[path.target])
        orders[path.target].append(server)
        orders[path.source].append(client)
        sent[path.source].append(index)
    asked = {node: (own,) for node, own in orders.items()}
    answers = call(run_probes, asked, LONGEST_CALL_S + _CALL_S)
    probes = {
        index: probe
        for node, answer in answers.items()
        for index, probe in zip(sent[node], answer, strict=True)
        # A server that died has closed its queue pair, which looks like a dead link.
        if paths[index].target in answers
    }
    return probes, nodes - answers.keys()

"""Made-up answers of the nodes to the RDMA probe, for fabrics too large or odd to build."""

from collections import Counter

from stress.analysis.evidence import Evidence
from stress.history.records import FailureRow
from stress.machine.perftest import RdmaProbe, free_tcp_ports
from stress.machine.rdma_endpoints import Endpoint, Rails, find_rails
from stress.markers.position import Point, Schedule, Stage, pack
from stress.markers.status import RankStatus
from stress.runner.rdma_probe import ProbePlan, probe_rdma

GOOD = {"answered": True, "finished": True, "bytes_per_s": 48e9, "round_trip_s": 4e-6, "resent": 0}
DEAD = {"answered": False, "error": "transport retry counter exceeded"}
MUTE = {"answered": None, "error": "perftest said: Couldn't allocate MR"}
SLOW = {**GOOD, "bytes_per_s": 1e8}
LOSSY = {**SLOW, "resent": 40}


def rails(count=1, **fields):
    ends = (Endpoint(port=f"mlx5_{n}:1", rate_gbps=400, **fields) for n in range(count))
    return Rails(endpoints=tuple(ends))


def survey_of(nodes, result=lambda *_: None, silent=lambda *_: False, waves=None, **plan):
    """`result(source, target, order)` gives a probe's fields, or None for a good one."""

    def answer(function, node, values):
        if function is find_rails:
            return nodes[node]
        if function is free_tcp_ports:
            return list(range(values[0]))
        (orders,) = values
        bulk = Counter((o.local.port, o.server is None) for o in orders if o.check.is_bulk)
        assert set(bulk.values()) <= {1}
        return [
            RdmaProbe(check=order.check, **result(node, int(order.server), order) or GOOD)
            for order in orders
            if order.server
        ]

    def call(function, arguments, timeout_s):
        if waves is not None and function is free_tcp_ports:
            waves.append(timeout_s)
        heard = (node for node in arguments if not silent(function, node))
        return {node: answer(function, node, arguments[node]) for node in heard}

    addresses = [str(node) for node in range(len(nodes))]
    return probe_rdma(ProbePlan(addresses=addresses, **{"budget_s": 3600, **plan}), call)


def stalled(nodes, survey, needed_bytes_per_s=4e8):
    """The evidence of a run in which every rank waits in the same dispatch."""
    position = pack(Stage.STEPS, 3, 0, Point.DISPATCH_ENTER)
    statuses = tuple(RankStatus(rank, position=position, idle_s=10.0) for rank in range(2 * nodes))
    return Evidence(
        schedule=Schedule(2),
        ranks_per_node=2,
        observations=(FailureRow(kind="stall", message="", source="watchdog"),),
        first_statuses=statuses,
        statuses=statuses,
        needed_bytes_per_s=needed_bytes_per_s,
        rdma=survey,
    )

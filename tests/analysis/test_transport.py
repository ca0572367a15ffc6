import numpy as np
import pytest

from stress.analysis.transport import Meter, Observed, transport_of
from tests.running import scenario

GB = 10**9
DEEPEP = scenario(backend="deepep")
GPUS = {rank: f"GPU-{rank}" for rank in range(4)}
# Each rank sends 1 GB to each, so at least 2 GB must reach each host, and 12 GB another GPU.
ALL_TO_ALL = {(source, target): GB for source in GPUS for target in GPUS}


def host(domain=None, has_rdma=True, **gigabytes):
    received = {kind: int(amount * GB) for kind, amount in gigabytes.items()}
    return Meter("h", domain, has_rdma, received)


def carrier(*meters, traffic=ALL_TO_ALL):
    sent = np.array([[traffic.get((source, target), 0) for target in GPUS] for source in GPUS])
    found = transport_of(DEEPEP, GPUS, Observed(meters, sent))
    assert found.proved == (found.name != "unknown")
    return found.name


RDMA = {"rdma": 2, "socket": 0.001, "nvlink": 9}


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (RDMA, "rdma"),
        ({"rdma": 0, "socket": 4}, "tcp"),
        ({"has_rdma": False, "socket": 4}, "tcp"),
        # Sockets over InfiniBand move the port's counters too.
        ({"rdma": 4.1, "ipoib": 4}, "tcp"),
        # It counts their headers as well, which at ten times the due bytes are more than a trace.
        ({"rdma": 20.4, "ipoib": 20}, "tcp"),
        ({"rdma": 20.74, "ipoib": 20}, "tcp"),
        # Our rows, which might as well be the headers of another job's sockets.
        ({"rdma": 102, "ipoib": 100}, "unknown"),
        # Another job's RDMA beside our sockets, or one rail of several that fell back.
        ({"rdma": 50, "socket": 4}, "unknown"),
        ({"rdma": 3.5, "socket": 0.5}, "unknown"),
        ({"rdma": 1, "socket": 0}, "unknown"),
        # The ports are there, and their counters cannot be read.
        ({"socket": 4}, "unknown"),
    ],
)
def test_each_host_must_have_seen_the_rows_arrive(other, expected):
    assert carrier(host(**RDMA), host(**other)) == expected


def test_a_pod_with_no_counters_is_told_how_to_get_them():
    observed = Observed([host(socket=0.001), host(socket=0.001)], np.full((4, 4), GB))
    found = transport_of(DEEPEP, GPUS, observed)
    assert not found.proved and "hostNetwork" in found.evidence


def test_a_fallback_outranks_a_doubt():
    assert carrier(host(rdma=0), host(rdma=0, socket=4)) == "tcp"


def test_too_little_traffic_proves_nothing():
    assert carrier(host(**RDMA), host(**RDMA), traffic={(0, 2): 1000}) == "unknown"
    assert carrier(host(**RDMA), host(**RDMA), traffic={}) == "unknown"
    assert not transport_of(DEEPEP, GPUS, None).proved


def test_a_host_that_was_sent_nothing_need_show_nothing():
    assert carrier(host(rdma=0), host(rdma=1), traffic={(0, 2): GB, (0, 3): GB}) == "rdma"


def test_nvlink_counts_between_hosts_only_inside_a_domain():
    assert carrier(host("a", rdma=0, nvlink=9), host("a", rdma=0, nvlink=9)) == "nvlink"
    assert carrier(host("a", rdma=0, nvlink=9), host("b", rdma=0, nvlink=9)) == "unknown"
    assert carrier(host("a", rdma=2, nvlink=9), host("a", rdma=2, nvlink=9)) == "unknown"


@pytest.mark.parametrize(
    ("seen", "expected"), [({"nvlink": 12}, "nvlink"), ({"loopback": 12}, "tcp"), ({}, "unknown")]
)
def test_on_one_host_it_is_what_joins_the_gpus(seen, expected):
    only = host(has_rdma=False, **seen)
    assert carrier(only, only) == expected
